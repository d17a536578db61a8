"""Turn the Python function of a tile into a program for the tile runner, by tracing it.

This is the whole compiler's idea once more, in small: call the function on proxies for arrays,
and write down what it does with them. The result is a list of NumPy's inner loops, which
`runtime/tiles/` runs without Python and without the GIL.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidynamo import _tiles
from minidynamo.codegen.support import threads
from minidynamo.codegen.support.tiles import TILE_RUNNERS, Shape, Tiled, fold, select
from minidynamo.codegen.tiles.inner_loops import RUNNER, address_of, find_loop, own_loop
from minidynamo.tensors import torch_private

TILE_BYTES = 2**15
"""About how much of the cache all the arrays of one tile may fill together."""

LEAST_TILE = 1024
"""With fewer elements, the calls of the inner loops would take longer than the loops."""

GRAIN = 2**16
"""How many elements, times the passes over them, are worth a thread."""

MAX_AXES = 8


@dataclass(eq=False)
class Proxy:
    dtype: np.dtype
    axes: tuple[int, ...]
    calls: list[tuple[Any, list["Proxy"]]]
    """Each inner loop with its operands. All proxies of a function share the list."""
    constant: bytes = b""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any) -> Any:
        return out[0].receive(ufunc, operands) if method == "__call__" else NotImplemented

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        if function is np.copyto and keywords in ({}, {"casting": "unsafe"}):
            target, source = operands
            return target.receive(function, [source])
        (out,) = keywords.values()
        if function is fold:  # A ufunc reduces if its result stays in one place.
            combine, terms = operands
            return out.receive(combine, [out, terms])
        return out.receive(function, operands)

    def __bool__(self) -> bool:
        raise TypeError("the function depends on the values in a tile")

    def receive(self, function: Any, operands: Sequence[Any]) -> "Proxy":
        """Note a call of which this is the result."""
        is_copy = function in (np.copyto, select)
        dtype = self.dtype if is_copy else next(x.dtype for x in operands if isinstance(x, Proxy))
        proxies = [x if isinstance(x, Proxy) else _constant(x, dtype) for x in (*operands, self)]
        loop = find_loop(function, [each.dtype for each in proxies])
        if loop is None:
            raise TypeError(f"{function.__name__} has no inner loop for these dtypes")
        self.calls.append((loop, proxies))
        return self


def _constant(number: Any, dtype: np.dtype) -> Proxy:
    if np.ndim(number) or np.result_type(dtype, number) != dtype:
        raise TypeError(f"{number!r} is no number of type {dtype}")
    with np.errstate(over="ignore"):
        return Proxy(dtype, (), [], np.array(number, dtype).tobytes())


def trace_program(tiled: Tiled) -> Callable[..., int]:
    """Raises if the function does anything but call ufuncs and primitives with `out=`."""
    calls: list[tuple[Any, list[Proxy]]] = []
    inputs = [Proxy(np.dtype(np.int8 if t is int else t), axes, calls) for t, axes in tiled.arrays]
    scratch = [Proxy(np.dtype(dtype), axes, calls) for dtype, axes in tiled.scratch]
    parameters = inputs + scratch
    for place, (dtype, axes) in enumerate(tiled.arrays):
        if dtype is int:  # An array of positions has no memory, so it is written into scratch.
            parameters[place] = Proxy(np.dtype(np.int64), axes, calls)
            calls.append((own_loop("positions"), [inputs[place], parameters[place]]))
            scratch.append(parameters[place])
    tiled.function(*parameters)
    constants = [each for _, operands in calls for each in operands if each.constant]
    return functools.partial(_tiles.run, _pack(calls, inputs, constants, scratch, tiled.whole))


def _pack(
    calls: Any, inputs: list[Proxy], constants: list[Proxy], scratch: list[Proxy], whole: Shape
) -> bytes:
    """The `Program` of `tiles.h`, then each `Kind`, and then each `Instruction`."""
    numbers = {each: number for number, each in enumerate(inputs + constants + scratch)}
    widest = max(len(each.axes) for each in numbers)
    width = sum(each.dtype.itemsize for each in numbers if len(each.axes) == widest)
    passes = sum(any(len(x.axes) == widest for x in operands) for _, operands in calls)
    # What is computed once for each row takes its calls too, so those tiles get more rows.
    tile = max(TILE_BYTES * (2 if whole else 1) // width, LEAST_TILE)
    counts = len(inputs), len(inputs + constants), len(numbers), len(calls)
    parts = [struct.pack("4i3n", *counts, _bits(whole), tile, max(GRAIN // max(passes, 1), 1))]
    parts += [struct.pack("2n8s", x.dtype.itemsize, _bits(x.axes), x.constant) for x in numbers]
    for loop, operands in calls:
        unused = [0] * (4 - len(operands))
        parts.append(struct.pack("7n", *loop, len(operands), *map(numbers.get, operands), *unused))
    return b"".join(parts)


def _bits(axes: Shape) -> int:
    if max(axes, default=0) >= MAX_AXES:
        raise ValueError("the loop has too many axes")
    return sum(1 << axis for axis in axes)


TILE_RUNNERS["native"] = trace_program

# Without torch's OpenMP workers, the runner uses the threads of `runtime/tiles/helpers.c`.
_parallel = ctypes.c_void_p.in_dll(RUNNER, "parallel")
if not threads.is_forked:
    _parallel.value = address_of(torch_private.EXTENSION_FILE, "GOMP_parallel")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_parallel, "value", None))
