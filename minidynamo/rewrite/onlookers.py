"""Might a callee read this frame's locals, as numexpr, `DataFrame.query` and debuggers do?

Then a graph break has to keep the dead locals too. That must be known at the first break, which
may come before such a callee is ever reached. So we search what the function could call, by the
names that each piece of code mentions, and run none of it. Dynamo has nothing like this.
"""

import collections
import functools
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from minidynamo import _runtime
from minidynamo.libraries import is_library
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.values import NULL, Constant, Lazy, Object, reachable

READS_A_FRAME = frozenset({"f_locals", "getargvalues", "set_trace"})
# What runs although no code names it.
IMPLIED = ("__call__", "__wrapped__", "__enter__", "__exit__", "__getitem__")
HOLDERS = (
    *(list, tuple, dict, functools.partial, property, staticmethod, classmethod),
    *(types.CellType, types.MethodType),
)
WITHOUT_CODE = (str, int, float, bool, types.NoneType, types.BuiltinFunctionType)
MOST_FUNCTIONS, MOST_ITEMS = 1000, 50


def has_onlooker(frame: RootFrame) -> bool:
    held = (part for value in (*frame.stack, *frame.slots.values()) for part in reachable(value))
    values = [real_or_class(part) for part in held if part is not NULL]
    pending, seen = collections.deque([(real_or_class(frame.function), values)]), set()
    while pending:
        function, values = pending.popleft()
        names = names_in(function.__code__)
        if not names.isdisjoint(READS_A_FRAME) and not is_library(function.__code__.co_filename):
            return True
        for callee, owner in callees_of(function, names, values):
            if (callee, id(owner)) not in seen and len(seen) < MOST_FUNCTIONS:
                seen.add((callee, id(owner)))
                pending.append((callee, [owner]))
    return False


def real_or_class(value: Any) -> Any:
    """What the traced code made is not real yet."""
    is_real = isinstance(value, Constant | Lazy) or (isinstance(value, Object) and value.source)
    return value.real if is_real else value.cls


def names_in(code: types.CodeType) -> set[str]:
    inner = (names_in(each) for each in code.co_consts if type(each) is types.CodeType)
    return set(code.co_names).union(*inner)


def callees_of(
    function: types.FunctionType, names: set[str], values: list[Any]
) -> Iterator[tuple[types.FunctionType, Any]]:
    """The functions that these names lead to, each with the object that it is an attribute of."""
    start: list[Any] = []
    if not is_library(function.__code__.co_filename):
        start += [*values, function.__defaults__, function.__kwdefaults__]
        for namespace in (function.__globals__, sys.modules):  # It may import as it runs.
            start += (namespace[name] for name in sorted(names) if name in namespace)
    # Of a library's function, only what it may wrap counts. That has the same `self`.
    layer = [(function.__closure__, values[0] if values else None), *((x, None) for x in start)]
    seen = set()
    for _ in range(5):  # As in `self.helpers["log"].write`.
        found = []
        for real, owner in layer:
            if type(real) is types.FunctionType:
                yield real, owner
            elif type(real) not in WITHOUT_CODE and id(real) not in seen:
                seen.add(id(real))
                found += parts_of(real, owner, names)
        layer = found


def parts_of(real: Any, owner: Any, names: set[str]) -> list[tuple[Any, Any]]:
    cls = type(real)
    if cls in HOLDERS:
        owner = real.__self__ if cls is types.MethodType else owner
        return [(part, owner) for part in gc.get_referents(real)[:MOST_ITEMS]]
    is_class = issubclass(cls, type)
    namespaces = [vars(base) for base in (real if is_class else cls).__mro__[:-1]]
    if cls.__dictoffset__ and not is_class:
        namespaces.append(_runtime.instance_dict(real))
    wanted = (*sorted(names), *IMPLIED, *(("__new__", "__init__") if is_class else ()))
    return [(each[name], real) for each in namespaces for name in wanted if name in each]
