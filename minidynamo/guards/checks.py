"""Guards: what compiled code assumes about the values at some sources.

Each class is one check instruction of runtime/guards.c. Dynamo: `GuardBuilder` in `guards.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodDescriptorType
from typing import Any

import torch

from minidynamo._runtime import MISSING, set_tensor_type
from minidynamo.events.tracing import Location
from minidynamo.guards.names import literal_of
from minidynamo.guards.sources import Apply, Field, Item, Known, Length, Source, TypeOf
from minidynamo.tensors import refusal, torch_private

set_tensor_type(torch_private.TensorBase, getattr(torch.Tensor, "__dlpack_c_exchange_api__", None))

# What changed, what it was and what it is now.
Difference = tuple[str, str, str]
Reader = Callable[[Source], Any]


class Check:
    operation: str
    sources: tuple[Source, ...]
    constant: Any = None
    pins: Source | None = None
    """The source of which it says what is there, if there is one."""
    asks_for_presence = False

    @property
    def expression(self) -> str:
        """Python source that is true exactly when the check passes."""
        raise NotImplementedError

    def differences(self, value_of: Reader) -> Iterator[Difference]:
        """Say why the check failed, given the present value of each source."""
        raise NotImplementedError


class Same(Check):
    operation = "same"

    def __init__(self, left: Source, right: Source) -> None:
        self.sources = (left, right)
        if type(right) is Known and type(left) is not TypeOf:
            self.pins = left
        elif type(right) is Known and right.value is not object:  # MISSING is a bare `object`.
            self.pins = left.operands[0]

    @property
    def expression(self) -> str:
        left, right = self.sources
        if right.constant is MISSING:
            return presence(left, False)
        if isinstance(left, Apply) and left.symbol:
            return left.name if right.constant is True else f"not ({left.name})"
        return f"{left.name} is {right.name}"

    def differences(self, value_of: Reader) -> Iterator[Difference]:
        left, right = self.sources
        if not isinstance(right, Known):
            yield left.name, f"the same object as {right.name}", "another"
        elif isinstance(left, Apply) and left.symbol:
            for name, number in {each.name: each for each in numbers_in(left)}.items():
                yield name, f"such that {left.name}", show(value_of(number))
        else:
            old, new = show(value_of(right)), show(value_of(left))
            yield left.name, old, f"another {new}" if new == old else new


class Distinct(Check):
    """No two of the sources give the same object."""

    operation = "distinct"

    def __init__(self, *sources: Source) -> None:
        self.sources = sources
        self.asks_for_presence = sources[1].constant is MISSING

    @property
    def expression(self) -> str:
        names = [source.name for source in self.sources]
        if self.asks_for_presence:
            return presence(self.sources[0], True)
        if len(names) == 2:
            return " is not ".join(names)
        return f"len({{id(each) for each in ({', '.join(names)})}}) == {len(names)}"

    def differences(self, value_of: Reader) -> Iterator[Difference]:
        if isinstance(self.sources[1], Known):
            yield (
                self.sources[0].name,
                f"not {show(value_of(self.sources[1]))}",
                show(value_of(self.sources[0])),
            )
            return
        first: dict[int, Source] = {}
        for source in self.sources:
            if (other := first.setdefault(id(value_of(source)), source)) is not source:
                yield source.name, f"distinct from {other.name}", "the same object"


class Equal(Check):
    """The same type and value. Unlike with `==`, -0.0 differs from 0.0, and NaN equals NaN."""

    operation = "equal"

    def __init__(self, source: Source, expected: Any) -> None:
        self.sources, self.constant, self.pins = (source,), expected, source

    @property
    def expression(self) -> str:
        (source,), expected = self.sources, self.constant
        if type(expected) is float and (expected == 0 or expected != expected):
            comparison = f"repr({source.name}) == '{expected}'"
        else:
            comparison = f"{source.name} == {literal_of(expected)}"
        if isinstance(source, Length | Apply) or type(expected) not in (int, float):
            return comparison
        return f"type({source.name}) is {type(expected).__name__} and {comparison}"

    def differences(self, value_of: Reader) -> Iterator[Difference]:
        yield self.sources[0].name, show(self.constant), show(value_of(self.sources[0]))


class TensorMatch(Check):
    """A tensor's metadata. A size or stride of None is symbolic, and has guards of its own."""

    operation = "tensor"

    def __init__(
        self,
        source: Source,
        example: torch.Tensor,
        sizes: tuple[int | None, ...],
        strides: tuple[int | None, ...],
    ) -> None:
        self.sources = (source,)
        self.constant = (example.dtype, example.device, example.requires_grad, sizes, strides)

    @property
    def expression(self) -> str:
        name = self.sources[0].name
        dtype, device, requires_grad, sizes, strides = self.constant
        if None in sizes + strides:
            parts = [f"{name}.dim() == {len(sizes)}"] + [
                f"{name}.{method}({dim}) == {number}"
                for method, numbers in (("size", sizes), ("stride", strides))
                for dim, number in enumerate(numbers)
                if number is not None
            ]
        else:
            parts = [f"{name}.shape == {sizes}", f"{name}.stride() == {strides}"]
        parts += [f"{name}.dtype == {dtype}", f"{name}.device == {literal_of(device)}"]
        parts.append(f"{'' if requires_grad else 'not '}{name}.requires_grad")
        return " and ".join(parts)

    def differences(self, value_of: Reader) -> Iterator[Difference]:
        name, tensor = self.sources[0].name, value_of(self.sources[0])
        if reason := refusal(tensor):
            yield name, "an ordinary tensor", reason
            return
        labels = ("dtype", "device", "requires_grad", "shape", "stride()")
        now = (tensor.dtype, tensor.device, tensor.requires_grad, (*tensor.shape,), tensor.stride())
        for label, old, new in zip(labels, self.constant, now, strict=True):
            if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
                if all(size in (None, other) for size, other in zip(old, new, strict=True)):
                    continue
            elif old == new:
                continue
            yield f"{name}.{label}", str(old).replace("None", "any"), str(new)


def is_exactly(source: Source, value: Any) -> Check:
    return Same(source, Known(value))


def has_type(source: Source, cls: type) -> Check:
    return Same(TypeOf(source), Known(cls))


def is_present(source: Source, present: bool) -> Check:
    return (Distinct if present else Same)(source, Known(MISSING))


def numbers_in(expression: Source) -> Iterator[Source]:
    """The sizes and numbers from which an expression is computed."""
    function = expression.operands[0].constant if isinstance(expression, Apply) else None
    if function is None or isinstance(function, MethodDescriptorType):
        yield from () if isinstance(expression, Known) else (expression,)
    else:
        for operand in expression.operands[1:]:
            yield from numbers_in(operand)


def presence(source: Source, present: bool) -> str:
    if isinstance(source, Item):
        container, key = source.operands
        if type(key.constant) is int and present:  # A list's `in` would look at its items.
            return f"{source.name} is not MISSING"
        return f"{key.name} {'in' if present else 'not in'} {container.name}"
    if isinstance(source, Field):
        return f"{'' if present else 'not '}hasattr({source.operands[0].name}, {source.constant!r})"
    return f"{source.name} is {'not ' if present else ''}MISSING"


def show(value: Any) -> str:
    text = "absent" if value is MISSING else literal_of(value, article="a ")
    return text if len(text) <= 80 else text[:77] + "..."


@dataclass(frozen=True, slots=True)
class Guard:
    """A check, and the line that needed it."""

    check: Check
    location: Location
    in_library: bool
