"""The threads that kernels run on, and the floating-point errors that they meet.

After each parallel op, torch's OpenMP workers spin for some milliseconds in wait for the next.
Threads of our own would have to fight them for the cores, and took half as long again when we
measured it. So we hand our work to those very workers. Where there are none, and for a program
on NumPy's arrays, the tile runner uses the threads of `runtime/tiles/helpers.c`.
"""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import torch

from minidynamo import _tiles


def _find_openmp() -> int:
    """The address of `GOMP_parallel` in the OpenMP that torch uses, or 0."""
    try:
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(start, ctypes.c_void_p).value or 0


_tiles.use_openmp(_find_openmp())
_is_forked = False


def _after_fork() -> None:
    """OpenMP's workers do not survive a fork, and it would wait for them for ever."""
    global _is_forked
    _is_forked = True
    _tiles.use_openmp(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def openmp_threads() -> int:
    """How many threads a kernel may ask OpenMP for."""
    return 1 if _is_forked else torch.get_num_threads()


def float_errors(kernel: Callable[..., None], *arguments: Any, threads: int = 0) -> int:
    """Call a C kernel, and return the errors that it met on any thread, as a NumPy kernel does: 1
    for a division by zero, 2 for an overflow and 8 for an invalid operation. Some may be spurious.
    """
    threads = threads or openmp_threads()
    _tiles.take_float_errors(threads)
    kernel(*arguments, threads=threads)
    return _tiles.take_float_errors(threads)
