"""The tile runner, in runtime/tiles/. Loops and their data are addresses."""

from typing import Any

import numpy as np

def run(program: bytes, threads: int, sizes: tuple[int, ...], layouts: tuple[Any, ...], /) -> int:
    """Returns the floating-point errors. The bytes are the `Program` of `tiles.h`."""

def ufunc_loop(ufunc: np.ufunc, place: int, /) -> tuple[int, int] | None:
    """The loop and the data for the types `ufunc.types[place]`."""
