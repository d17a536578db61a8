"""The record of events: what compilation did, in order, as plain data.

Every stage emits events, and every view (`explain`, the diagrams, the logs) reads them, so the
views cannot disagree. The kinds of event are frozen dataclasses, one module per stage. With
nobody listening, an event is counted for `stats()` and dropped.

Read this file, then `tracing`, `lowering` and `kernels`.

Dynamo has no single counterpart: it spreads this over `TORCH_LOGS`, `counters` and tlparse.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from minidynamo.plugins import Table


@dataclass(frozen=True)
class Event:
    """The base of all events. An event holds no real tensor and no other object of the user's."""


@dataclass(frozen=True)
class Postponed(Event):
    """What those who listen without watching get in place of an event that is costly to make."""

    make: Callable[[], Event]


Listener = Callable[[Event], None]

counts: Counter[type[Event]] = Counter()
_listeners: ContextVar[tuple[tuple[Listener, bool], ...]] = ContextVar("listeners", default=())
subscribers: set[Listener] = set()
"""These are passed the events of all threads."""

DESCRIBERS: Table[str, Callable[..., Any]] = Table("describers")
"""What turns an "entry", a "guard", a "kernel" and the like into plain data for an event."""


def emit(event: Event) -> None:
    counts[type(event)] += 1
    for listener in (*subscribers, *(listener for listener, _ in _listeners.get())):
        listener(event)


def emit_lazily(kind: type[Event], make: Callable[[], Event]) -> None:
    """Count an event, and make it only once somebody looks."""
    if watching():
        emit(make())
    else:
        counts[kind] += 1
        emit(Postponed(make))


def watching() -> bool:
    """Whether anyone listens. Ask before building an event that is costly and not counted."""
    return bool(subscribers) or any(is_watching for _, is_watching in _listeners.get())


def described(kind: str, *parts: Any) -> Any:
    """Details that only a watcher needs. None if there is no watcher, or no describer."""
    describe = DESCRIBERS.find(kind) if watching() else None
    return describe(*parts) if describe else None


@contextlib.contextmanager
def listening(listener: Listener, is_watching: bool = True) -> Iterator[None]:
    """Pass this thread's events to `listener`. If it is not watching, none is made for its sake."""
    token = _listeners.set((*_listeners.get(), (listener, is_watching)))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextlib.contextmanager
def recording() -> Iterator[list[Event]]:
    """Collect the events that this thread emits inside the block."""
    record: list[Event] = []
    with listening(record.append):
        yield record


@dataclass(frozen=True)
class PhaseTimed(Event):
    """Where compile time goes."""

    phase: str
    seconds: float
    """Without the phases that ran inside this one, so that all of them add up to the whole."""


_inner: ContextVar[list[float]] = ContextVar("minidynamo inner phases")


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
