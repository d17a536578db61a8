"""What runs around the kernels of a group on each call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidynamo import events
from minidynamo.arrays.error_modes import heeded_errors
from minidynamo.events.lowering import RanEagerly

_FLAGS = {"divide": 1, "over": 2, "invalid": 8}

_LONGEST_PAUSE = 64


class Inexact(Exception):
    """The kernels would not do what NumPy does. Nothing that the caller can see has changed."""


def expect(array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """Kernels read raw memory, and what NumPy returns between two groups has no guard."""
    if array.strides != strides or array.shape != shape or not array.flags.aligned:
        raise Inexact("an array does not lie in memory as it did when it was traced")


def as_array(number: float, dtype: type) -> np.ndarray:
    """A Python number, which may be too large for the dtype of the array that it meets."""
    try:
        if dtype is not np.float32 or not 3.4e38 < abs(number) < np.inf:
            return np.array(number, dtype)
    except (OverflowError, ValueError):
        pass
    raise Inexact(f"{number} is not a value of {dtype.__name__}")


def check_flags(flags: int) -> None:
    """`flags` are the floating-point exceptions that the processor noted during the kernels."""
    for kind, treatment in heeded_errors().items():
        # The vector math library does not always note an underflow.
        if kind == "under" or flags & _FLAGS[kind]:
            raise Inexact(f"np.errstate has {kind}={treatment!r}, and NumPy may have to act on it")


def with_fallback(fused: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """A program that warns on every call should not do all its work twice, so after each
    failure in a row the kernels sit out twice as many calls."""
    pause = waiting = 0

    def group(*inputs: Any) -> Any:
        nonlocal pause, waiting
        if waiting > 0:
            waiting -= 1
            return plain(*inputs)
        try:
            results = fused(*inputs)
        except Inexact as reason:
            events.emit(RanEagerly(str(reason)))
            waiting, pause = pause, min(2 * pause + 1, _LONGEST_PAUSE)
        else:
            pause = 0
            return results
        return plain(*inputs)

    return group
