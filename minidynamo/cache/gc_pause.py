"""Python's garbage collector is paused while a frame is compiled, and runs once afterwards.

A trace is full of cycles, and refers to the user's objects, which must die on time. With the
collector off meanwhile, all of it is still in the youngest generation at the end, which is quick to
collect. But that keeps resetting the count by which CPython decides to collect the older ones,
where the graphs of dead functions lie, so now and then we do that too.
"""

import contextlib
import gc
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from minidynamo import _runtime
from minidynamo.cache.code_cache import all_caches

FULL_COLLECTION_EVERY = 300
_compilations = itertools.count(1)
_collector_was_enabled: list[bool] = []


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Only one thread is ever inside."""
    with all_caches.lock, passing_on_interrupts():
        was_enabled = gc.isenabled()
        try:
            _collector_was_enabled.append(was_enabled)
            gc.disable()
            yield
        finally:
            try:
                is_due = was_enabled and next(_compilations) % FULL_COLLECTION_EVERY == 0
                gc.collect(2 if is_due else 0)
            finally:
                if was_enabled:
                    gc.enable()
                _collector_was_enabled.pop()


@contextlib.contextmanager
def passing_on_interrupts() -> Iterator[None]:
    """Compiling lets many objects die, and Python ignores a Ctrl-C that lands in a finalizer."""
    previous, thread, interrupts = sys.unraisablehook, threading.get_ident(), []

    def hook(ignored: Any) -> None:
        is_interrupt = issubclass(ignored.exc_type, KeyboardInterrupt | SystemExit)
        if is_interrupt and threading.get_ident() == thread:
            interrupts.append(ignored.exc_value or ignored.exc_type)
        else:
            previous(ignored)

    try:
        sys.unraisablehook = hook
        yield
    finally:
        sys.unraisablehook = previous
        if interrupts:
            raise interrupts.pop()


def after_fork() -> None:
    """A thread that was compiling does not exist in the child, and will never tidy up."""
    _runtime.after_fork()
    if all_caches.lock.acquire(blocking=False):
        all_caches.lock.release()
        return
    all_caches.lock = threading.RLock()
    if any(_collector_was_enabled):
        gc.enable()
    _collector_was_enabled.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
