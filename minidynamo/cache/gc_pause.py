"""Python's garbage collector is paused while a frame is compiled, and runs once afterwards.

A trace is full of cycles, and refers to the user's objects, which must die on time. With the
collector off meanwhile, all of it is still in the youngest generation at the end, which is quick to
collect. But that keeps resetting the count by which CPython decides to collect the older ones,
where the graphs of dead functions lie, so now and then we do that too.
"""

import contextlib
import gc
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any

FULL_COLLECTION_EVERY = 300
_compilations = itertools.count(1)
_collector_was_enabled: list[bool] = []


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The caller holds the compiler's lock, so only one thread is ever inside."""
    was_enabled = gc.isenabled()
    with passing_on_interrupts():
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
    """Compiling lets many objects die, and Python ignores a Ctrl-C that lands in a finaliser."""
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


def abandon_pause() -> None:
    """In the child of a fork, for the pause of a thread that was left behind."""
    if any(_collector_was_enabled):
        gc.enable()
    _collector_was_enabled.clear()
