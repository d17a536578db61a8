"""What NumPy kernels call: the loop over all tiles, and the primitives that NumPy lacks.

This is their definition, in plain Python, which a debugger can step through. A plug-in may offer
to do the same in C, on smaller tiles and on several threads.
"""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from minidynamo.cpython import generated
from minidynamo.plugins import Table

IN_KERNELS = frozenset(
    "tiled scalar partials select negate truncated_quotient fold erf erfc convert_half".split()
)

TILE = 2**16
"""About how many elements a tile has in Python, where each call takes a microsecond."""

Shape = tuple[int, ...]

Kind = tuple[type, tuple[int, ...]]
"""The dtype of an array, and the axes that it varies along. `int` means an array of positions."""

Layout = tuple[Any, ...]
"""A tensor or an array, its steps along the axes of the kernel, and perhaps an offset, in
elements. A fourth entry means that each thread has a copy of its own, and how far apart they are.
Without memory it stands for positions: the array that holds `offset + steps · index`."""

TILE_RUNNERS: Table[str, Callable[["Tiled"], Any]] = Table("tile runners")
"""Under "native", what makes a function of `(threads, shape, layouts)`, or raises."""


@dataclass
class Tiled:
    function: Callable[..., None]
    """It takes a tile of each of the arrays, and then scratch."""

    arrays: Sequence[Kind]
    scratch: Sequence[Kind]

    whole: Shape
    """The axes that no tile may cut, because they are reduced."""

    def __call__(self, threads: int, shape: Shape, *layouts: Layout) -> int:
        """Returns the errors met: 1 for a division by zero, 2 for an overflow, 8 for a NaN."""
        if self.program is None:
            return self.run_in_python(shape, layouts)
        return self.program(threads, shape, layouts)

    @functools.cached_property
    def program(self) -> Any:
        trace = TILE_RUNNERS.find("native")
        try:
            return trace(self) if trace and not generated.is_dumping() else None
        except Exception:  # A user's own op may do anything with its arrays.
            return None

    def run_in_python(self, shape: Shape, layouts: Sequence[Layout]) -> int:
        if 0 in shape:
            return 0
        errors: set[int] = set()
        with np.errstate(all="call", under="ignore", call=lambda _, flags: errors.add(flags)):
            for spans in itertools.product(*self._cut(shape)):
                pairs = zip(self.arrays, layouts, strict=True)
                tiles = [_tile_of(kind, spans, *layout[:3]) for kind, layout in pairs]
                tiles += [np.empty(_shape_of(spans, axes), dtype) for dtype, axes in self.scratch]
                self.function(*tiles)
        return functools.reduce(int.__or__, errors, 0)

    def _cut(self, shape: Shape) -> list[list[range]]:
        """The spans of the tiles along each axis. Inner axes stay whole while there is room."""
        room = TILE // math.prod(shape[axis] for axis in self.whole)
        spans: list[list[range]] = []
        for axis, size in reversed(list(enumerate(shape))):
            extent = size if axis in self.whole else min(size, max(room, 1))
            room //= 1 if axis in self.whole else extent
            spans.insert(0, [range(size)[at : at + extent] for at in range(0, size, extent)])
        return spans


def tiled(
    arrays: Sequence[Kind], scratch: Sequence[Kind] = (), whole: Shape = ()
) -> Callable[[Callable[..., None]], Tiled]:
    return lambda function: Tiled(function, arrays, scratch, whole)


def _shape_of(spans: Sequence[range], axes: Shape) -> Shape:
    return tuple(len(span) if axis in axes else 1 for axis, span in enumerate(spans))


def _tile_of(
    kind: Kind, spans: Sequence[range], memory: Any, steps: Shape, offset: int = 0
) -> np.ndarray:
    """An array on the memory of a tensor, which the caller keeps alive.

    `tensor.numpy()` would forbid resizing the tensor ever after, and refuses one with a gradient.
    """
    dtype, axes = kind
    shape = _shape_of(spans, axes)
    offset += sum(span.start * step for span, step in zip(spans, steps, strict=True))
    if memory is None:
        counters = np.indices(shape, sparse=True)
        return np.asarray(sum((c * step for c, step in zip(counters, steps, strict=True)), offset))
    size = np.dtype(dtype).itemsize
    address = memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data_ptr()
    first: Any = (ctypes.c_char * size).from_address(address + offset * size)
    strides = [step * size for step in steps]
    return np.lib.stride_tricks.as_strided(np.frombuffer(first, dtype), shape, strides)


def scalar(number: float, dtype: type) -> np.ndarray:
    if dtype is np.float32 and type(number) is float and 1e-37 < abs(number) < 1e38:
        return np.array(number, dtype)  # It cannot warn, and `errstate` takes microseconds.
    with np.errstate(all="ignore"):
        return np.array(number).astype(dtype)


def partials(threads: int, shape: tuple[int, ...], identity: float, dtype: type) -> np.ndarray:
    """A row of running totals for each thread. No two rows share a line of the cache."""
    return np.full((threads, math.prod(shape) + 64 // np.dtype(dtype).itemsize), identity, dtype)


def _primitive(function: Callable[..., None]) -> Callable[..., None]:
    """Let the proxy for an array see the call, as NumPy's own functions do."""

    @functools.wraps(function)
    def dispatch(*operands: Any, out: Any) -> None:
        if isinstance(out, np.ndarray):
            function(*operands, out=out)
        else:
            out.__array_function__(dispatch, (), operands, {"out": out})

    return dispatch


@_primitive
def select(condition: Any, if_true: Any, if_false: Any, out: np.ndarray) -> None:
    out[...] = np.where(condition, np.asarray(if_true, out.dtype), np.asarray(if_false, out.dtype))


@_primitive
def negate(x: np.ndarray, out: np.ndarray) -> None:
    """NumPy 2.4's `negative` misreads elements that are `itemsize` apart, if `out` has gaps."""
    out[...] = np.negative(x)


@_primitive
def truncated_quotient(a: Any, b: Any, out: np.ndarray) -> None:
    np.floor_divide(a - np.fmod(a, b), b, out=out)


@_primitive
def fold(combine: np.ufunc, x: np.ndarray, out: np.ndarray) -> None:
    """Combine what `out` holds with all of `x` along the axes that `out` lacks."""
    axes = tuple(axis for axis, size in enumerate(out.shape) if size == 1)
    combine(out, combine.reduce(x, axes, out.dtype, keepdims=True), out=out)


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    """A tensor on a tile. Kernels hold bfloat16, which NumPy lacks, as uint16."""
    tensor = torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


@_primitive
def erf(x: np.ndarray, out: np.ndarray) -> None:
    torch.erf(_as_tensor(x), out=_as_tensor(out))


@_primitive
def erfc(x: np.ndarray, out: np.ndarray) -> None:
    torch.erfc(_as_tensor(x), out=_as_tensor(out))


@_primitive
def convert_half(x: np.ndarray, out: np.ndarray) -> None:
    """To or from a 16-bit float."""
    _as_tensor(out).copy_(_as_tensor(x))
