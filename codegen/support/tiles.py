"""Run a NumPy kernel tile by tile, on as many threads as torch uses.

NumPy releases the GIL while it loops, so threads do work side by side, but they queue for it
between any two calls. Tiles are therefore as large as the cache allows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from minidynamo.codegen.support.threads import in_parallel

TILE = 2**17
"""About how many elements a tile has."""

Shape = tuple[int, ...]
Scratch = tuple[tuple[type, tuple[int, ...]], ...]
"""For each scratch array, its dtype and the axes that it varies along."""


def run_tiles(
    function: Callable[..., None],
    shape: Shape,
    arrays: list[Any],
    scratch: Sequence[tuple[type, tuple[int, ...]]] = (),
    reduced: tuple[int, ...] = (),
    partials: Sequence[type] = (),
) -> list[np.ndarray]:
    """Call `function` on each tile of `arrays`, then of the partial results, then on scratch.

    A tile spans the `reduced` axes, unless there are `partials`. Then each tile has a place of
    its own for its result in each of these, and they are returned.
    """
    threads = torch.get_num_threads()
    shapes = tuple([array.shape for array in arrays])
    plan = _plan(shape, shapes, reduced, len(partials), threads)
    results: list[np.ndarray] = [np.empty(plan.partial_shape, dtype) for dtype in partials]
    arrays, kinds, parts = arrays + results, tuple(scratch), min(threads, len(plan.tiles))

    def work(part: int) -> None:
        # Neighbouring tiles go to one thread, so that two do not wait for the same fresh page.
        first, last = (len(plan.tiles) * each // parts for each in (part, part + 1))
        arena = _take_arena()
        with np.errstate(all="ignore"):  # Like torch, and unlike NumPy, 1 / 0 is no event.
            if len(shape) > 1 and 512 <= shape[-1] < 8192:
                # Or NumPy copies a broadcast operand to fill its buffer. The block undoes this.
                np.setbufsize(shape[-1] // 16 * 16)
            for tile_shape, places in plan.tiles[first:last]:
                tiles = [array[place] for array, place in zip(arrays, places, strict=True)]
                function(*tiles, *arena.arrays(kinds, tile_shape))
        _arenas.append(arena)

    if parts == 1:
        work(0)
    elif parts > 1:
        in_parallel(work, parts)
    return results


@dataclass(frozen=True)
class _Plan:
    tiles: list[tuple[Shape, list[Any]]]
    """The shape of each tile, and the index of its part of each array."""

    partial_shape: Shape


@functools.lru_cache(maxsize=512)
def _plan(
    shape: Shape, shapes: tuple[Shape, ...], reduced: tuple[int, ...], partials: int, threads: int
) -> _Plan:
    counts = _tile_counts(shape, reduced, bool(partials), threads)
    tiles = []
    for numbers in itertools.product(*map(range, counts)) if all(shape) else ():
        spans = [
            slice(size * number // count, size * (number + 1) // count)
            for size, number, count in zip(shape, numbers, counts, strict=True)
        ]
        places = [
            (*(slice(None) if n == 1 else span for n, span in zip(own, spans, strict=True)), ...)
            for own in shapes
        ]
        slots = [
            slice(n, n + 1) if axis in reduced else spans[axis] for axis, n in enumerate(numbers)
        ]
        tiles.append(
            (tuple(each.stop - each.start for each in spans), places + [(*slots,)] * partials)
        )
    return _Plan(tiles, tuple(counts[a] if a in reduced else shape[a] for a in range(len(shape))))


def _tile_counts(shape: Shape, reduced: tuple[int, ...], is_split: bool, threads: int) -> list[int]:
    """Into how many parts each axis is cut. Inner axes stay whole while there is room."""
    counts = [1] * len(shape)
    whole = () if is_split else reduced
    room = TILE / max(math.prod(shape[axis] for axis in whole), 1)
    for axis in reversed(range(len(shape))):
        if axis not in whole and shape[axis]:
            # Leave room for several rows, or the partial results are as large as the input.
            limit = room / 8 if is_split and axis > max(reduced) else room
            counts[axis] = min(math.ceil(shape[axis] / max(limit, 1)), shape[axis])
            room /= shape[axis] / counts[axis]
    cut = [axis for axis, count in enumerate(counts) if count > 1]
    if len(cut) == 1:  # The same number of tiles for each thread.
        sharing = min(threads, counts[cut[0]])
        counts[cut[0]] = min(math.ceil(counts[cut[0]] / sharing) * sharing, shape[cut[0]])
    return counts


class _Arena:
    """The scratch memory of one running thread. All kernels share it, so it stays in the cache."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._views: dict[tuple[Scratch, Shape], list[np.ndarray]] = {}

    def arrays(self, kinds: Scratch, tile: Shape) -> list[np.ndarray]:
        views = self._views.get((kinds, tile))
        if views is None:
            views = self._carve(kinds, tile)
            if math.prod(tile) <= 16 * TILE:
                self._views[kinds, tile] = views
        return views

    def _carve(self, kinds: Scratch, tile: Shape) -> list[np.ndarray]:
        shapes = [[n if axis in axes else 1 for axis, n in enumerate(tile)] for _, axes in kinds]
        if math.prod(tile) > 16 * TILE:  # A row far longer than was traced: do not hold on to it.
            return [np.empty(shape, dtype) for shape, (dtype, _) in zip(shapes, kinds, strict=True)]
        sizes = [
            math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / 64) * 64
            for shape, (dtype, _) in zip(shapes, kinds, strict=True)
        ]
        if sum(sizes) + 64 > self._memory.size or len(self._views) > 1024:
            self._memory = np.empty(max(sum(sizes) + 64, self._memory.size), np.uint8)
            self._views.clear()
        starts = itertools.accumulate(sizes, initial=-self._memory.ctypes.data % 64)
        return [
            np.ndarray(shape, dtype, self._memory, start)
            for shape, (dtype, _), start in zip(shapes, kinds, starts, strict=False)
        ]


_arenas: list[_Arena] = []
"""Those that no thread is using."""


def _take_arena() -> _Arena:
    try:
        return _arenas.pop()
    except IndexError:
        return _Arena()
