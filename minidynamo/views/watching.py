"""Running frames while somebody watches: the cache lookup of runtime/trampoline.c, told aloud.

While `_runtime.observer` is set, the hook asks it for a `Call` at the start of each frame, and has
that run the frame's segments. Otherwise none of this file runs. Dynamo has no counterpart.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Protocol

import torch

from minidynamo import _runtime, events
from minidynamo.cache.code_cache import CacheEntry, CodeCache
from minidynamo.driver import Compiler
from minidynamo.events import Event
from minidynamo.events.calls import (
    Attempt,
    CallEnded,
    CallStarted,
    SegmentAbandoned,
    SegmentRan,
    StepRan,
)
from minidynamo.events.tracing import FrameCompiled, GraphBreak
from minidynamo.views import records


class Record:
    """A list of events, and what it has been told so far."""

    def __init__(self, told: list[Event]) -> None:
        self.events, self.is_open = told, True
        self.call_numbers = itertools.count(sum(isinstance(each, CallStarted) for each in told))
        self.serials = {each.serial for each in told if isinstance(each, FrameCompiled)}
        self.breaks = {each.key for each in told if isinstance(each, GraphBreak)}

    def add(self, event: Event) -> None:
        if isinstance(event, FrameCompiled):
            self.serials.add(event.serial)
        elif isinstance(event, GraphBreak):
            self.breaks.add(event.key)
        if self.is_open:  # A task that was started inside the block may outlive it.
            self.events.append(event)

    def introduce(self, site: CodeCache, version: CacheEntry) -> None:
        """Tell of an entry that was compiled before the recording began, or by another thread."""
        if version.serial not in self.serials:
            frame = dataclasses.replace(records.in_full(site, version), is_earlier=True)
            for event in (*version.story, frame):
                if not isinstance(event, GraphBreak) or event.key not in self.breaks:
                    self.add(event)


class Debugger(Protocol):
    """What `dump` changes about running."""

    def compiler_for(self, compiler: Compiler) -> Compiler: ...


@dataclass(frozen=True)
class Observer:
    records: tuple[Record, ...] = ()
    debugger: Debugger | None = None

    def __call__(self, site: CodeCache) -> "Call":
        return Call(self, site)


class Running(threading.local):
    call: "Call | None" = None


_running = Running()


class Call:
    """One frame, from its start to its end."""

    def __init__(self, observer: Observer, site: CodeCache) -> None:
        self.debugger, self.caller = observer.debugger, _running.call
        self.numbers = {record: next(record.call_numbers) for record in observer.records}
        for record, number in self.numbers.items():
            caller = self.caller.numbers.get(record) if self.caller else None
            record.add(CallStarted(number, site.unique_name, site.location, caller))
        _running.call = self

    def tell(self, kind: Callable[..., Event], *fields: Any) -> None:
        for record, number in self.numbers.items():
            record.add(kind(number, *fields))

    def end(self, raised: type[BaseException] | None) -> None:
        _running.call = self.caller
        self.tell(CallEnded, raised and raised.__name__)

    def run_segment(
        self, hooked: Any, site: CodeCache, function: FunctionType, values: tuple[Any, ...]
    ) -> Any:
        """Returns the function's result, a hand-off or RUN_UNCOMPILED."""
        compiler = hooked._compiler
        if self.debugger:
            compiler = self.debugger.compiler_for(compiler)
        tried: list[Attempt] = []
        fits = functools.partial(self.fits, tried, site, function, values)
        version = next(filter(fits, site.versions_of(compiler)), None)
        is_hit = version is not None
        if version is None:
            version = compiler.version_for(hooked, site, function, values)
        serial = version.serial if version.compiled else None
        self.introduce(site, version)
        self.tell(
            SegmentRan, site.unique_name, site.location, (*tried,), serial, is_hit, version.reason
        )

        result = version.entry.run(function, values)
        if result is _runtime.RUN_UNCOMPILED and version.compiled:
            self.tell(SegmentAbandoned)
        elif version.step:
            self.tell(StepRan, version.step.name)
        return result

    def fits(
        self,
        tried: list[Attempt],
        site: CodeCache,
        function: FunctionType,
        values: tuple[Any, ...],
        version: CacheEntry,
    ) -> bool:
        if version.entry not in site.entries:
            return False  # It was compiled under other switches.
        with torch._C.DisableTorchFunction():  # This goes on where the guard on modes stops.
            report = version.entry.diagnose(function, values)
            if version.compiled and self.numbers:
                self.introduce(site, version)
                failures = tuple(version.guards.failures(report))
                tried.append(Attempt(version.serial, version.compiled.entry, failures))
        return version.guards.distance(report) == 0

    def introduce(self, site: CodeCache, version: CacheEntry) -> None:
        for record in self.numbers if version.compiled else ():
            record.introduce(site, version)


@contextlib.contextmanager
def observing(record: Record | None = None, debugger: Debugger | None = None) -> Iterator[None]:
    """Add to what already observes this thread's calls."""
    outer = _runtime.observer.get(Observer())
    inner = Observer((*outer.records, *filter(None, [record])), debugger or outer.debugger)
    token = _runtime.observer.set(inner)
    try:
        yield
    finally:
        _runtime.observer.reset(token)


@contextlib.contextmanager
def recording_calls(told: list[Event] | None = None) -> Iterator[list[Event]]:
    """Like `events.recording`, with the events of calls too. Given a record, go on with it."""
    record = Record([] if told is None else told)
    try:
        with events.listening(record.add), observing(record):
            yield record.events
    finally:
        record.is_open = False
