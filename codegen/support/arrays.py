"""What NumPy kernels call besides NumPy: the primitives that it lacks.

These definitions say what each means, and run when a kernel runs in Python. The tile runner has
a loop in C for each instead (`inner_loops.py`).
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

__all__ = [
    "convert_half",
    "erf",
    "erfc",
    "fold",
    "negate",
    "partials",
    "scalar",
    "select",
    "truncated_quotient",
]

Array = np.ndarray


def scalar(number: float, dtype: type) -> Array:
    with np.errstate(all="ignore"):
        return np.array(number).astype(dtype)


def partials(threads: int, shape: tuple[int, ...], identity: float, dtype: type) -> Array:
    """A row of running totals for each thread. No two rows share a line of the cache."""
    return np.full((threads, math.prod(shape) + 64 // np.dtype(dtype).itemsize), identity, dtype)


def _primitive(function: Callable[..., None]) -> Callable[..., None]:
    """Let the stand-in for an array see the call, as NumPy's own functions do."""

    @functools.wraps(function)
    def dispatch(*operands: Any, out: Any) -> None:
        if isinstance(out, np.ndarray):
            function(*operands, out=out)
        else:
            out.__array_function__(dispatch, (), operands, {"out": out})

    return dispatch


@_primitive
def select(condition: Any, if_true: Any, if_false: Any, out: Array) -> None:
    out[...] = np.where(condition, np.asarray(if_true, out.dtype), np.asarray(if_false, out.dtype))


@_primitive
def negate(x: Array, out: Array) -> None:
    """NumPy 2.4's `negative` misreads elements that are `itemsize` apart, if `out` has gaps."""
    out[...] = np.negative(x)


@_primitive
def truncated_quotient(a: Any, b: Any, out: Array) -> None:
    np.floor_divide(a - np.fmod(a, b), b, out=out)


@_primitive
def fold(combine: np.ufunc, x: Array, out: Array) -> None:
    """Combine what `out` holds with all of `x` along the axes that `out` lacks."""
    axes = tuple(axis for axis, size in enumerate(out.shape) if size == 1)
    combine(out, combine.reduce(x, axes, out.dtype, keepdims=True), out=out)


def _as_tensor(array: Array) -> torch.Tensor:
    """A tensor on a tile. Kernels hold bfloat16, which NumPy lacks, as uint16."""
    tensor = torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


@_primitive
def erf(x: Array, out: Array) -> None:
    torch.erf(_as_tensor(x), out=_as_tensor(out))


@_primitive
def erfc(x: Array, out: Array) -> None:
    torch.erfc(_as_tensor(x), out=_as_tensor(out))


@_primitive
def convert_half(x: Array, out: Array) -> None:
    """To or from a 16-bit float."""
    _as_tensor(out).copy_(_as_tensor(x))
