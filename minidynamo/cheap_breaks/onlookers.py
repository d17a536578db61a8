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
import weakref
from collections.abc import Iterator
from typing import Any

from minidynamo import _runtime
from minidynamo.cache.skip_rules import is_library
from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply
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

_verdicts: weakref.WeakKeyDictionary[types.CodeType, bool] = weakref.WeakKeyDictionary()


def has_onlooker(frame: RootFrame) -> bool:
    values = (value for value in (*frame.stack, *frame.slots.values()) if value is not NULL)
    held = [part for value in values for part in reachable(value)]
    if leads_to_a_reader(real_or_class(frame.function), [*map(real_or_class, held)]):
        return True
    for value in held:  # The next call may bring another callback.
        function = function_of(real_or_class(value))
        if value.source and function and not is_library(function.__code__.co_filename):
            verdict = Apply(reads_callers_locals, value.source)
            frame.trace.guard(is_exactly(verdict, reads_callers_locals(function)))
    return False


def function_of(real: Any) -> types.FunctionType | None:
    real = real.__func__ if type(real) is types.MethodType else real
    return real if type(real) is types.FunctionType else None


def reads_callers_locals(real: Any) -> bool:
    if (function := function_of(real)) is None:
        return False
    if (verdict := _verdicts.get(function.__code__)) is None:
        verdict = _verdicts[function.__code__] = leads_to_a_reader(function, [])
    return verdict


def leads_to_a_reader(function: types.FunctionType, values: list[Any]) -> bool:
    """`values` are the objects that its frame holds."""
    pending = collections.deque([(function, values)])
    seen: set[tuple[types.FunctionType, int]] = set()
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
