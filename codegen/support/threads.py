"""Run a Python function on several threads at once.

After each parallel op, torch's OpenMP workers spin for some milliseconds in wait for the next.
Threads of our own would have to fight them for the cores, and took half as long again when we
measured it. So where torch uses OpenMP, we hand our work to those very workers.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.py_object)


def _find_openmp() -> Any:
    """`GOMP_parallel`, the function that a compiler turns `#pragma omp parallel` into."""
    try:
        start = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = [_Task, ctypes.py_object, ctypes.c_uint, ctypes.c_uint], None
    return start


_openmp = _find_openmp()
_is_forked = False


def _after_fork() -> None:
    """OpenMP's workers do not survive a fork, and it would wait for them for ever."""
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def openmp_threads() -> int:
    """How many threads a kernel may ask OpenMP for."""
    return 1 if _is_forked else torch.get_num_threads()


@_Task
def _call(function: Callable[[], None]) -> None:
    function()


def in_parallel(work: Callable[[int], None], parts: int) -> None:
    """Call `work(0)` to `work(parts - 1)`, each on a thread of its own if there are enough."""
    waiting = iter(range(parts))
    errors: list[BaseException] = []

    def worker() -> None:
        try:
            for part in waiting:
                work(part)
        except BaseException as error:
            errors.append(error)

    if _openmp is not None and not _is_forked:
        # Always the whole team: OpenMP ends the workers that a smaller one leaves out.
        _openmp(_call, worker, torch.get_num_threads(), 0)
    else:
        helpers = [threading.Thread(target=worker) for _ in range(parts - 1)]
        for helper in helpers:
            helper.start()
        worker()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
