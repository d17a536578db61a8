"""What NumPy kernels call besides NumPy: views of tensors, and the primitives that it lacks."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

__all__ = [
    "Positions",
    "borrow",
    "convert_half",
    "erf",
    "erfc",
    "expm1",
    "log1p",
    "max_over",
    "maximum",
    "min_over",
    "minimum",
    "prod_over",
    "scalar",
    "select",
    "sum_over",
    "truncated_quotient",
]

Array = np.ndarray
Shape = tuple[int, ...]

_Memory = ctypes.c_char * (sys.maxsize // 2)


def borrow(tensor: torch.Tensor, dtype: type, shape: Shape, steps: Shape, offset: int = 0) -> Array:
    """An array on the memory of a tensor, which the caller keeps alive.

    `tensor.numpy()` would forbid resizing the tensor ever after, and refuses one with a gradient.
    """
    size = tensor.element_size()
    memory: Any = _Memory.from_address(tensor.data_ptr())
    return np.ndarray(shape, dtype, memory, offset * size, [step * size for step in steps])


def scalar(number: float, dtype: type) -> Array:
    with np.errstate(all="ignore"):
        return np.array(number).astype(dtype)


@dataclass(frozen=True)
class Positions:
    """Stands for an array that holds `offset + steps · index`. Only its tiles are ever made."""

    shape: Shape
    steps: Shape
    offset: int = 0

    def __getitem__(self, spans: tuple[slice, ...]) -> Array:
        counters = np.ix_(
            *(np.arange(*s.indices(n)) for s, n in zip(spans, self.shape, strict=False))
        )
        terms = (counter * step for counter, step in zip(counters, self.steps, strict=True))
        return np.asarray(sum(terms, self.offset), np.int64)


def select(condition: Any, if_true: Any, if_false: Any, out: Array) -> None:
    """`np.where` with `out=`. It works on the bits, since a branch that cannot be predicted takes
    ten times as long: `b ^ ((a ^ b) * condition)` is `a` or `b`."""
    bits = f"u{out.itemsize}"
    a, b = (np.asarray(each, out.dtype).view(bits) for each in (if_true, if_false))
    result = out.view(bits)
    if b.ndim == 0 and b == 0:
        np.multiply(a, condition, out=result)
    elif a.ndim == 0 and a == 0:
        np.multiply(b, np.logical_not(condition), out=result)
    else:
        np.bitwise_xor(a, b, out=result)
        np.multiply(result, condition, out=result)
        np.bitwise_xor(result, b, out=result)


def maximum(a: Any, b: Any, out: Array) -> None:
    """Against a number, NumPy vectorizes `clip` and not `maximum`."""
    array, other = (a, b) if np.ndim(a) else (b, a)
    if out.dtype.kind == "f" and np.ndim(array) and not np.ndim(other):
        array.clip(other, np.inf, out=out)
    else:
        np.maximum(a, b, out=out)


def minimum(a: Any, b: Any, out: Array) -> None:
    array, other = (a, b) if np.ndim(a) else (b, a)
    if out.dtype.kind == "f" and np.ndim(array) and not np.ndim(other):
        array.clip(-np.inf, other, out=out)
    else:
        np.minimum(a, b, out=out)


def truncated_quotient(a: Any, b: Any, out: Array) -> None:
    np.floor_divide(a - np.fmod(a, b), b, out=out)


def sum_over(axes: Shape, x: Array, out: Array) -> None:
    """NumPy adds pairwise only along the innermost axis. Long sums along others need float64."""
    serial = math.prod(x.shape[axis] for axis in axes if axis != x.ndim - 1)
    if x.dtype == np.float32 and serial > 512:
        np.copyto(out, np.add.reduce(x, axes, np.float64, keepdims=True), casting="same_kind")
    elif axes == (x.ndim - 1,) and x.shape[-1] <= 2048 and x.dtype.kind == "f":
        np.einsum("...i->...", x, out=out[..., 0])  # Twice as fast, but not pairwise.
    else:
        np.add.reduce(x, axes, out.dtype, out, keepdims=True)


def _fold(function: np.ufunc, axes: Shape, x: Array, out: Array) -> None:
    function.reduce(x, axes, out.dtype, out, keepdims=True)


prod_over = functools.partial(_fold, np.multiply)
max_over = functools.partial(_fold, np.maximum)
min_over = functools.partial(_fold, np.minimum)


def _as_tensor(array: Array) -> torch.Tensor:
    """A tensor on a tile. Kernels hold bfloat16, which NumPy lacks, as uint16."""
    tensor = torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def _from_aten(function: Callable[..., Any], x: Array, out: Array) -> None:
    function(_as_tensor(x), out=_as_tensor(out))


erf = functools.partial(_from_aten, torch.erf)
erfc = functools.partial(_from_aten, torch.erfc)
log1p = functools.partial(_from_aten, torch.log1p)
expm1 = functools.partial(_from_aten, torch.expm1)


def convert_half(x: Array, out: Array) -> None:
    """To or from a 16-bit float."""
    _as_tensor(out).copy_(_as_tensor(x))
