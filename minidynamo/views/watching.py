"""Running frames while somebody watches: the cache lookup of runtime/trampoline.c, told aloud.

While `_runtime.observer` is set, the hook asks it for a `Call` at the start of each frame, and has
that run the frame's segments. Otherwise none of this file runs. Dynamo has no counterpart.
"""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Protocol

from minidynamo import _runtime, events
from minidynamo.cache.code_cache import CacheEntry, CodeCache, all_caches
from minidynamo.cache.requests import UNREPORTED
from minidynamo.driver import Compiler
from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled, GraphBreak
from minidynamo.views.call_events import (
    Attempt,
    BreakStubRan,
    CallEnded,
    CallStarted,
    SegmentAbandoned,
    SegmentRan,
)
from minidynamo.views.records import describe_entry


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

    def introduce(self, cache: CodeCache, entry: CacheEntry) -> None:
        """Tell of an entry that was compiled before the recording began, or by another thread."""
        if entry.serial not in self.serials:
            frame = dataclasses.replace(describe_entry(cache, entry), is_earlier=True)
            cause = frame.graph_break
            if cause and cause.kind not in UNREPORTED and cause.key not in self.breaks:
                self.add(cause)
            for event in (*entry.compile_events, frame):
                self.add(event.make() if isinstance(event, events.Postponed) else event)


class Debugger(Protocol):
    """What `dump` changes about running."""

    def compiler_for(self, compiler: Compiler) -> Compiler: ...


@dataclass(frozen=True)
class Observer:
    records: tuple[Record, ...] = ()
    debugger: Debugger | None = None

    def __call__(self, cache: CodeCache) -> "Call":
        return Call(self, cache)


class Running(threading.local):
    call: "Call | None" = None


_running = Running()


class Call:
    """One frame, from its start to its end."""

    def __init__(self, observer: Observer, cache: CodeCache) -> None:
        self.debugger, self.caller = observer.debugger, _running.call
        self.numbers = {record: next(record.call_numbers) for record in observer.records}
        for record, number in self.numbers.items():
            caller = self.caller.numbers.get(record) if self.caller else None
            record.add(CallStarted(number, cache.unique_name, cache.location, caller))
        _running.call = self

    def tell(self, kind: Callable[..., Event], *fields: Any) -> None:
        for record, number in self.numbers.items():
            record.add(kind(number, *fields))

    def end(self, raised: type[BaseException] | None) -> None:
        _running.call = self.caller
        self.tell(CallEnded, raised and raised.__name__)

    def run_segment(
        self, hooked: Any, cache: CodeCache, function: FunctionType, values: tuple[Any, ...]
    ) -> Any:
        """Returns the function's result, a hand-off or RUN_UNCOMPILED."""
        compiler = hooked._compiler
        if self.debugger:
            compiler = self.debugger.compiler_for(compiler)
        entry, tried = self.search(cache, compiler, function, values)
        is_hit = entry is not None
        if entry is None:
            with all_caches.lock:  # Or another thread might drop the new entry at once.
                native = compiler(hooked, cache, function, values)
                entry = next((each for each in cache.all_entries if each.native is native), None)
        if entry is None:  # A finaliser has called `reset`.
            return _runtime.RUN_UNCOMPILED
        serial = entry.serial if entry.compiled else None
        self.introduce(cache, entry)
        self.tell(
            SegmentRan, cache.unique_name, cache.location, tried, serial, is_hit, entry.reason
        )

        result = entry.native.run(function, values)
        if result is _runtime.RUN_UNCOMPILED and entry.compiled:
            self.tell(SegmentAbandoned)
        elif entry.stub:
            self.tell(BreakStubRan, entry.stub.name)
        return result

    def search(
        self, cache: CodeCache, compiler: Compiler, function: FunctionType, values: tuple[Any, ...]
    ) -> tuple[CacheEntry | None, tuple[Attempt, ...]]:
        """The entry that the hook would run, and the compiled ones that it would try."""
        tried: list[Attempt] = []
        for entry in cache.entries_of(compiler):
            if entry.native not in cache.entries:
                continue  # It was compiled under other switches.
            report = entry.diagnose(function, values)
            if entry.compiled and self.numbers:
                self.introduce(cache, entry)
                tried.append(Attempt(entry.serial, entry.compiled.entry, entry.failures(report)))
            if entry.guards.distance(report) == 0:
                return entry, tuple(tried)
        return None, tuple(tried)

    def introduce(self, cache: CodeCache, entry: CacheEntry) -> None:
        for record in self.numbers if entry.compiled else ():
            record.introduce(cache, entry)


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
