"""A guard as plain data: what it asks, of which object, and the answer that it wants."""

import enum
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo._runtime import MISSING
from minidynamo.events import DESCRIBERS
from minidynamo.events.tracing import Location
from minidynamo.guards import sources
from minidynamo.guards.checks import Check, Distinct, Equal, Guard, Same, show
from minidynamo.guards.names import with_short_paths
from minidynamo.guards.sources import Apply, Field, Known, Length, Source, TypeOf


class GuardKind(enum.Enum):
    """What a guard asks."""

    TENSOR = "a tensor's dtype, device, sizes and strides"
    TYPE = "an object's class"
    VALUE = "a constant, such as a number, a string, True or None"
    LENGTH = "a container's length"
    CONDITION = "a relation among symbolic sizes and numbers"
    IDENTITY = "that it is one fixed object, such as a function's code"
    PRESENCE = "whether a key or an attribute is there"
    ALIASING = "whether paths lead to the same object"


class GuardOrigin(enum.Enum):
    """What kind of place the guarded object is read from."""

    INPUT = "an argument or closure variable, or what it holds"
    NAMESPACE = "a global, a builtin or an attribute of a class or Python module, or what it holds"
    FUNCTION = "the code or the defaults of a function that was inlined"
    STATE = "global state, such as grad mode"


@dataclass(frozen=True)
class GuardRecord:
    expression: str
    """A Python expression that is true for as long as the compiled code may be used."""
    path: tuple[str, ...]
    """The objects on the way to the guarded one, from an argument or other root down to it."""
    location: Location
    """The user's line that was being traced."""
    in_library: bool
    """Whether library code that this line called, rather than the line itself, read the value."""
    kind: GuardKind
    origin: GuardOrigin
    expected: str
    """What it wants in short, without the subject: a class, a value, a tensor's description."""

    def __str__(self) -> str:
        return with_short_paths(self.expression)


def describe_guard(guard: Guard) -> GuardRecord:
    subject = guard.check.sources[0]
    if isinstance(subject, TypeOf | Length):
        subject = subject.operands[0]
    kind, expected = summary_of(guard.check)
    facts = (guard.location, guard.in_library, kind, origin_of(subject), expected)
    return GuardRecord(guard.check.expression, subject.path, *facts)


def describe_switch(name: str, value: str, location: Location) -> GuardRecord:
    """A setting of ours has no guard, but it causes a recompile as if it had one."""
    facts = (location, False, GuardKind.VALUE, GuardOrigin.STATE, value)
    return GuardRecord(f"{name} is {value}", (name,), *facts)


DESCRIBERS.update(guard=describe_guard, switch=describe_switch)


def summary_of(check: Check) -> tuple[GuardKind, str]:
    """What it asks, and the answer that it wants."""
    match check, *check.sources:
        case Same(), _, Known(constant=constant) if constant is MISSING:
            return GuardKind.PRESENCE, "absent"
        case Same(), TypeOf(), Known(name=name):
            return GuardKind.TYPE, name
        case Same(), Apply(symbol=str()), Known(name=name):
            return GuardKind.CONDITION, name
        case Same(), _, Known(value=value, name=name):
            is_value = issubclass(type(value), bool | enum.Enum | torch.dtype | None)
            return GuardKind.VALUE if is_value else GuardKind.IDENTITY, name
        case Same(), _, Source(name=name):
            return GuardKind.ALIASING, f"the same as {name}"
        case Distinct(asks_for_presence=True), *_:
            return GuardKind.PRESENCE, "present"
        case Distinct(), _, Known(name=name), *_:
            return GuardKind.IDENTITY, f"not {name}"
        case Distinct(), _, Source(name=name):
            return GuardKind.ALIASING, f"distinct from {name}"
        case Distinct(), _, *others:
            return GuardKind.ALIASING, f"distinct from {len(others)} others"
        case Equal(), source:
            kind = GuardKind.LENGTH if isinstance(source, Length) else GuardKind.VALUE
            return kind, show(check.constant)
    dtype, device, requires_grad, sizes, strides = check.constant
    layout = f"{list(sizes)}, strides {strides}".replace("None", "any")
    text = f"{dtype}{layout}, {device}".removeprefix("torch.")
    return GuardKind.TENSOR, f"{text}, requires grad" if requires_grad else text


def origin_of(source: Any) -> GuardOrigin:
    """The last step of the path that tells."""
    while source is not None:
        match source:
            case Field(constant="__code__" | "__defaults__" | "__kwdefaults__"):
                return GuardOrigin.FUNCTION
            case Field(constant="__globals__" | "__builtins__") | sources.ClassAttribute():
                return GuardOrigin.NAMESPACE
            case sources.Argument() | sources.Function():
                return GuardOrigin.INPUT
        root, source = source, source.parent
    if root.operands and getattr(root.operands[0], "value", None) is torch.autograd.forward_ad:
        return GuardOrigin.STATE  # It keeps its switch in a global.
    is_state = isinstance(root, Apply) and not any(
        issubclass(type(getattr(each, "value", None)), type) for each in root.operands[1:]
    )
    return GuardOrigin.STATE if is_state else GuardOrigin.NAMESPACE
