"""Turn the Python function of a tile into a program for the tile runner, by tracing it.

This is the whole compiler's idea once more, in small: call the function on proxies for arrays,
and write down what it does with them. The result is a list of NumPy's inner loops, which
`runtime/tiles/` runs without Python and without the GIL.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidynamo import _tiles
from minidynamo.codegen.support import threads
from minidynamo.codegen.support.tiles import TILE_RUNNERS, Tiled, fold, select
from minidynamo.codegen.tiles.inner_loops import Loop, address_of, find_loop
from minidynamo.tensors import torch_private

TILE_BYTES = 2**15
"""About how much of the cache all the arrays of one tile may fill together."""

LEAST_TILE = 1024
"""With fewer elements, the calls of the inner loops would take longer than the loops."""

GRAIN = 2**16
"""How many elements, times the passes over them, are worth a thread."""


@dataclass(eq=False)
class Proxy:
    dtype: np.dtype
    axes: tuple[int, ...]
    trace: "Trace"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        return self.trace.call(ufunc, operands, *out)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        if function is np.copyto and keywords in ({}, {"casting": "unsafe"}):
            target, source = operands
            return self.trace.call(function, [source], target)
        (out,) = keywords.values()
        if function is fold:  # A ufunc reduces if its result stays in one place.
            combine, terms = operands
            return self.trace.call(combine, [out, terms], out)
        return self.trace.call(function, operands, out)

    def __bool__(self) -> bool:
        raise TypeError("the function depends on the values in a tile")


class Trace:
    def __init__(self) -> None:
        self.constants: dict[Proxy, np.ndarray] = {}
        self.calls: list[tuple[Loop, list[Proxy]]] = []

    def call(self, function: Any, operands: Sequence[Any], out: Proxy) -> Proxy:
        is_copy = function in (np.copyto, select)
        dtype = out.dtype if is_copy else next(x.dtype for x in operands if isinstance(x, Proxy))
        proxies = [x if isinstance(x, Proxy) else self._constant(x, dtype) for x in operands]
        loop = find_loop(function, [each.dtype for each in (*proxies, out)])
        if loop is None:
            raise TypeError(f"{function.__name__} has no inner loop for these dtypes")
        self.calls.append((loop, [*proxies, out]))
        return out

    def positions(self, source: Proxy) -> Proxy:
        """An array of positions has no memory, so it is written into scratch first."""
        written = Proxy(np.dtype(np.int64), source.axes, self)
        self.calls.append(((_tiles.own_loop("positions") or 0, 0), [source, written]))
        return written

    def _constant(self, number: Any, dtype: np.dtype) -> Proxy:
        if np.ndim(number) or np.result_type(dtype, number) != dtype:
            raise TypeError(f"{number!r} is no number of type {dtype}")
        proxy = Proxy(dtype, (), self)
        with np.errstate(over="ignore"):
            self.constants[proxy] = np.array(number, dtype)
        return proxy


def trace_program(tiled: Tiled) -> _tiles.Program:
    """Raises if the function does anything but call ufuncs and primitives with `out=`."""
    trace, given, scratch, whole = Trace(), tiled.arrays, tiled.scratch, tiled.whole
    inputs = [Proxy(np.dtype(np.int8 if t is int else t), axes, trace) for t, axes in given]
    temporaries = [Proxy(np.dtype(dtype), axes, trace) for dtype, axes in scratch]
    parameters = inputs + temporaries
    for place, (dtype, _) in enumerate(given):
        if dtype is int:
            parameters[place] = trace.positions(inputs[place])
            temporaries.append(parameters[place])
    tiled.function(*parameters)

    numbers = {each: n for n, each in enumerate([*inputs, *trace.constants, *temporaries])}
    widest = max(len(each.axes) for each in numbers)
    width = sum(each.dtype.itemsize for each in numbers if len(each.axes) == widest)
    passes = sum(any(len(x.axes) == widest for x in operands) for _, operands in trace.calls)
    return _tiles.Program(
        kinds=[(each.dtype.itemsize, _bits(each.axes)) for each in numbers],
        given=len(inputs),
        constants=tuple(trace.constants.values()),
        instructions=[(*loop, *map(numbers.__getitem__, rest)) for loop, rest in trace.calls],
        whole=_bits(whole),
        # What is computed once for each row takes its calls too, so those tiles get more rows.
        tile=max(TILE_BYTES * (2 if whole else 1) // width, LEAST_TILE),
        grain=max(GRAIN // max(passes, 1), 1),
    )


def _bits(axes: Sequence[int]) -> int:
    if max(axes, default=0) >= _tiles.MAX_AXES:
        raise ValueError("the loop has too many axes")
    return sum(1 << axis for axis in axes)


TILE_RUNNERS["native"] = trace_program

# Without torch's OpenMP workers, the runner uses the threads of `runtime/tiles/helpers.c`.
if not threads.is_forked:
    _tiles.use_openmp(address_of(torch_private.EXTENSION_FILE, "GOMP_parallel") or 0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _tiles.use_openmp(0))
