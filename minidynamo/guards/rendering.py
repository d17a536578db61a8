"""A guard program as a Python function, in which a debugger can stop. Only `dump` asks for it.

It follows the machine instruction by instruction. A guard's own expression would not do:
`options['gain']` may run a `__getitem__` of the user's, which the machine never does. The
functions at the top are what the loads and checks of runtime/guards.c do.
"""

import copy
import math
import os
import types
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from minidynamo._runtime import MISSING, instance_dict
from minidynamo.generated import comment
from minidynamo.guards.checks import Check
from minidynamo.guards.names import fresh_name
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Apply, Argument, Known, length, lookup, short_name
from minidynamo.tensors import refusal


def item(container: Any, key: Any) -> Any:
    for cls in (list, tuple):
        if issubclass(type(container), cls):
            return cls.__getitem__(container, key)
    mapping: Any = dict if issubclass(type(container), dict) else types.MappingProxyType
    return mapping.get(container, key, MISSING)


def field(owner: Any, name: str) -> Any:
    descriptor = lookup(type(owner), name)
    if type(descriptor) not in (types.MemberDescriptorType, types.GetSetDescriptorType):
        raise TypeError(f"{name} is no longer a field")
    try:
        return descriptor.__get__(owner, type(owner))
    except (AttributeError, ValueError):  # An empty slot or cell.
        return MISSING


def equal(actual: Any, expected: Any) -> bool:
    if type(actual) is not type(expected):
        return False
    if isinstance(actual, float):
        return float.hex(actual) == float.hex(expected)  # Unlike ==, on NaN and on -0.0.
    if isinstance(actual, tuple):
        return len(actual) == len(expected) and all(map(equal, actual, expected))
    return actual is expected or bool(actual == expected)


HELPERS = {
    **{each.__name__: each for each in (item, length, field, equal, lookup, instance_dict)},
    **{"MISSING": MISSING, "refusal": refusal, "torch": torch},
}
LOADS = {
    "type": "type({})",
    "length": "length({})",
    "item": "item({}, {})",
    "field": "field({}, {constant!r})",
    "instance_dict": "instance_dict({})",
    "class_attribute": "lookup({}, {constant!r})",
}
INLINED = ("type", "length", "call", "instance_dict")


class Rendering:
    """`source` defines `guards_pass(this_function, *arguments)`."""

    def __init__(self, program: GuardProgram, arguments: Sequence[Argument]) -> None:
        self.known: dict[str, Known] = {}
        self.taken = {*HELPERS, "guards_pass", "this_function", "type", "len", "id", "each"}
        self.parameters = [self.fresh(each.name) for each in arguments]
        self.lines = [f"def guards_pass({', '.join(['this_function', *self.parameters])}):"]
        sources = {number: source for source, number in program.registers.items()}
        uses = Counter(number for _, operands, _ in program.instructions for number in operands)
        texts: dict[int, str] = {}
        loads: list[Any] = []
        location = None
        for number, (operation, numbers, _) in enumerate(program.instructions):
            operands = [texts[each] for each in numbers]
            if guard := program.guards.get(number):
                if guard.location != location:
                    file, line, _ = location = guard.location
                    place = f"{os.path.basename(file)}:{line}: {location.source}"
                    self.lines += [""] * (len(self.lines) > 1) + [f"    {comment(place)}"]
                failure = self.failure(operation, guard.check, operands)
                self.lines += [*loads, f"    if {failure}:", "        return False"]
                loads.clear()
            elif uses[number]:
                texts[number] = text = self.load(sources[number], operands)
                if operands and (uses[number] > 1 or operation not in INLINED):
                    texts[number] = self.fresh(short_name(sources[number]))
                    loads.append(f"    {texts[number]} = {text}")
        self.source = "\n".join([*self.lines, "    return True", ""])

    def fresh(self, hint: str) -> str:
        return fresh_name(hint, self.taken)

    def constant(self, known: Known) -> str:
        value = known.value
        if type(value) in (bool, types.NoneType) or value is MISSING:
            return known.name
        if type(value) in (int, str) or (type(value) is float and math.isfinite(value)):
            return known.name
        return self.named(known)

    def named(self, known: Known) -> str:
        name = self.fresh(known.name[:60])
        self.known[name] = known
        return name

    def load(self, source: Any, operands: list[str]) -> str:
        match source:
            case Argument():
                return self.parameters[source.constant]
            case Known():
                return self.constant(source)
            case Apply(symbol=str(symbol)):
                left, right = (each if is_atom(each) else f"({each})" for each in operands[1:])
                return f"{left} {symbol} {right}"
            case Apply():
                return f"{operands[0]}({', '.join(operands[1:])})"
        template = LOADS.get(source.operation, source.name)
        return template.format(*operands, constant=source.constant)

    def failure(self, operation: str, check: Check, operands: list[str]) -> str:
        """An expression that is true when the check fails."""
        first, last = operands[0], operands[-1]
        if isinstance(other := check.sources[-1], Known) and not last.isidentifier():
            last = self.named(other)  # `is` cannot compare with a literal.
        match operation, len(operands):
            case "has_type", _:
                return f"type({first}) is not {last}"
            case "has_length", _:
                return f"length({first}) != {check.constant}"
            case "same", _ if getattr(check.sources[0], "symbol", None):
                return f"not ({first})" if last == "True" else first
            case "same", _:
                return f"{first} is not {last}"
            case "distinct", 2:
                return f"{first} is {last}"
            case "distinct", count:
                return f"len({{id(each) for each in ({', '.join(operands)})}}) != {count}"
            case "equal", _:
                return f"not equal({first}, {self.constant(Known(check.constant))})"
        renamed = copy.copy(check)
        renamed.sources = (Argument(0, first),)
        return f"not ({renamed.expression}) or refusal({first})"

    def checker(self, code: types.CodeType) -> Callable[..., bool]:
        """Run the compiled `source`. What the guards hold weakly is only bound during a call."""

        def passes(*inputs: Any) -> bool:
            names = HELPERS | {name: known.value for name, known in self.known.items()}
            try:
                return types.FunctionType(code, names)(*inputs)
            except (LookupError, AttributeError, TypeError, ArithmeticError, RuntimeError):
                return False  # A path is gone. Other errors include a debugger's `quit`.

        return passes


def is_atom(text: str) -> bool:
    return all(part.isidentifier() or part.isdigit() for part in text.split(".")) or (
        text.partition("(")[0].isidentifier() and text.find(")") == len(text) - 1
    )
