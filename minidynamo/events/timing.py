"""Where compile time goes."""

import contextlib
import contextvars
import time
from collections.abc import Iterator
from dataclasses import dataclass

from minidynamo.events import Event, emit


@dataclass(frozen=True)
class PhaseTimed(Event):
    phase: str
    seconds: float
    """Without the phases that ran inside this one, so that all of them add up to the whole."""


_inner: contextvars.ContextVar[list[float]] = contextvars.ContextVar("minidynamo inner phases")


@contextlib.contextmanager
def timed(phase: str) -> Iterator[None]:
    """Emit the time that a block, or each call of a decorated function, takes."""
    inner: list[float] = []
    token, start = _inner.set(inner), time.perf_counter()
    try:
        yield
    finally:
        seconds = time.perf_counter() - start
        _inner.reset(token)
        _inner.get([]).append(seconds)
        emit(PhaseTimed(phase, seconds - sum(inner)))
