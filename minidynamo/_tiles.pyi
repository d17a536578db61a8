"""The tile runner, in runtime/tiles/. Loops and their data are addresses."""

from typing import Any

import numpy as np

MAX_AXES: int
HAS_AVX512: int

class Program:
    def __init__(
        self,
        kinds: list[tuple[int, int]],
        given: int,
        constants: tuple[np.ndarray, ...],
        instructions: list[tuple[int, ...]],
        whole: int,
        tile: int,
        grain: int,
    ) -> None:
        """The arrays are those `given` to each run, the constants, and then scratch. `kinds` has
        the itemsize and the axes of each. An instruction is a loop, its data and its operands."""

    def run(self, threads: int, sizes: tuple[int, ...], layouts: tuple[Any, ...], /) -> int:
        """Returns the floating-point errors."""

def ufunc_loop(ufunc: np.ufunc, place: int, /) -> tuple[int, int] | None:
    """The loop and the data for the types `ufunc.types[place]`."""

def own_loop(name: str, /) -> int | None: ...
def use_openmp(parallel: int, /) -> None: ...
