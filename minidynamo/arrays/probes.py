"""Ask real NumPy what a call gives, by making the call on scratch arrays of the same layout.

Where a result lies in memory tells whether it is a view, and of what. Answers are remembered,
so a loop costs one probe for each kind of call in it.
"""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch.fx.node import map_aggregate

from minidynamo.arrays.fake_array import FakeArray, refusal
from minidynamo.arrays.repeated_warnings import already_shown
from minidynamo.tensors import NeedsData, Storage
from minidynamo.tensors.operators import map_values

MOST_REMEMBERED = 4096


@dataclass(frozen=True)
class Operand:
    """Marks the place of an array or a tensor among the arguments."""

    number: int
    layout: FakeArray
    is_tensor: bool = False
    requires_grad: bool = False

    def __repr__(self) -> str:
        layout = self.layout
        traits = (layout.dtype.char, layout.strides, layout.writeable, self.requires_grad)
        return f"<{self.number} {layout} {traits} {self.is_tensor}>"


@dataclass(frozen=True)
class Result:
    layout: FakeArray
    """Its offset counts from the first element of the operand that it is a view of."""
    is_tensor: bool
    base: int | None
    """The number of that operand."""
    is_base_itself: bool


_answers: dict[Any, Any] = {}


def probe(function: Any, args: Any, kwargs: Any, operands: list[Operand]) -> Any:
    """What the call returns, with a `Result` in place of each array, scalar and tensor."""
    typed = map_plain(lambda each: (type(each), each), (args, kwargs))  # 1 is not `int64(1)`.
    key = (function, repr(typed), torch.is_grad_enabled())
    if key not in _answers:
        try:
            answer = attempt(function, args, kwargs, operands, is_zero=True)
        except (numpy.linalg.LinAlgError, ZeroDivisionError):
            answer = attempt(function, args, kwargs, operands, is_zero=False)
        if len(_answers) >= MOST_REMEMBERED:
            _answers.clear()
        return _answers.setdefault(key, answer)
    return _answers[key]


def attempt(function: Any, args: Any, kwargs: Any, operands: list[Operand], is_zero: bool) -> Any:
    examples = [example_of(operand, is_zero) for operand in operands]
    args, kwargs = map_plain(
        lambda each: examples[each.number] if isinstance(each, Operand) else each, (args, kwargs)
    )
    with numpy.errstate(all="ignore"), refusing_warnings():
        answer = function(*args, **kwargs)
        return map_plain(lambda each: describe(each, operands, examples), answer)


@contextlib.contextmanager
def refusing_warnings() -> Iterator[None]:
    """`warnings.catch_warnings` would make every module forget which it has shown already."""
    filters = warnings.filters
    try:
        warnings.filters = [("always", None, Warning, None, 0)]
        with already_shown(Warning) as caught:
            yield
            if caught:
                raise NeedsData("it gives a warning")
    finally:
        warnings.filters = filters


def map_plain(function: Any, value: Any) -> Any:
    """FX's version enters slices and named tuples. But it makes lists immutable and of another
    type, which NumPy would notice."""
    return map_values(lambda each: map_aggregate(each, function), value)


def example_of(operand: Operand, is_zero: bool) -> Any:
    """Zeros cost no memory until they are written. The second choice is an identity matrix."""
    layout = operand.layout
    if layout.is_scalar:
        return layout.cls(not is_zero)
    low, high = layout.bounds()
    memory = numpy.zeros(high - low, numpy.uint8)
    example: Any = numpy.ndarray(layout.shape, layout.dtype, memory, -low, layout.strides)
    if not is_zero:
        example[...] = numpy.eye(layout.shape[-2], layout.shape[-1]) if layout.ndim > 1 else 1
    example.flags.writeable = layout.writeable
    if operand.is_tensor:
        return torch.from_numpy(example).requires_grad_(operand.requires_grad)
    return example


def describe(real: Any, operands: list[Operand], examples: list[Any]) -> Any:
    is_tensor = isinstance(real, torch.Tensor)
    if not is_tensor and not isinstance(real, numpy.ndarray | numpy.generic):
        return real
    if is_tensor and (real.requires_grad or not real.is_cpu):
        raise NeedsData("it gives a tensor that needs gradients, or is not on the CPU")
    array = real.numpy() if is_tensor else real
    if reason := refusal(array):
        raise NeedsData(f"its result is not traced, because {reason}")
    layout = FakeArray.of(array, Storage())
    for operand, example in zip(operands, examples, strict=True):
        if not layout.is_scalar and not operand.layout.is_scalar:
            low, high = operand.layout.bounds()
            offset = address_of(real) - address_of(example)
            if low <= offset < high or real is example:
                return Result(
                    replace(layout, offset=offset), is_tensor, operand.number, real is example
                )
    return Result(layout, is_tensor, None, False)


def address_of(real: Any) -> int:
    return real.data_ptr() if isinstance(real, torch.Tensor) else real.ctypes.data
