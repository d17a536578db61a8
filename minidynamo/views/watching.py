"""Running frames while somebody watches: the cache lookup of runtime/trampoline.c, told aloud.

While `_runtime.observer` is set, the hook asks it for a `Witness` at the start of each frame, and
has that run the frame's segments. Otherwise none of this file runs. Dynamo has no counterpart.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from minidynamo import _runtime, events, settings
from minidynamo.cache.code_cache import CacheEntry, CodeCache, all_caches
from minidynamo.cache.recompiles import Report, nearest_of
from minidynamo.cache.requests import UNREPORTED
from minidynamo.driver import Compiler
from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled, GraphBreak
from minidynamo.views.calls import Attempt, Call, CallStarted, Segment
from minidynamo.views.records import describe_entry


class Recording:
    """A list of events, and the cache entries that it has been told of so far."""

    def __init__(self, told: list[Event]) -> None:
        self.events, self.is_open = told, True
        self.frames = {each.serial: each for each in told if isinstance(each, FrameCompiled)}

    def add(self, event: Event) -> None:
        if isinstance(event, FrameCompiled):
            self.frames[event.serial] = event
        if self.is_open:  # A task that was started inside the block may outlive it.
            self.events.append(event)

    def introduce(self, cache: CodeCache, entry: CacheEntry) -> None:
        """Tell of an entry that was compiled before the recording began, or by another thread."""
        if entry.compiled and entry.serial not in self.frames:
            frame = dataclasses.replace(describe_entry(cache, entry), is_earlier=True)
            cause, told = frame.graph_break, (x for x in self.events if isinstance(x, GraphBreak))
            if cause and cause.kind not in UNREPORTED and all(x.key != cause.key for x in told):
                self.add(cause)
            for event in (*entry.compile_events, frame):
                self.add(event.make() if isinstance(event, events.Postponed) else event)


@dataclass(frozen=True)
class Observer:
    records: tuple[Recording, ...] = ()
    twin_of: Callable[[Compiler], Compiler] | None = None
    """Inside `dump`, what gives the compiler to use instead."""

    def __call__(self, cache: CodeCache) -> "Witness":
        return Witness(self, cache)


_running = threading.local()


class Witness:
    """Follows one frame from its start to its end, and writes its story for each record."""

    def __init__(self, observer: Observer, cache: CodeCache) -> None:
        self.twin_of, self.caller = observer.twin_of, getattr(_running, "witness", None)
        self.calls = {each: Call(cache.unique_name, cache.location) for each in observer.records}
        for record, call in self.calls.items():
            caller = self.caller.calls.get(record) if self.caller else None
            if caller and caller.segments:
                caller.segments[-1].callees.append(call)
            else:
                record.add(CallStarted(call))
        _running.witness = self

    def end(self, raised: type[BaseException] | None) -> None:
        _running.witness = self.caller
        for call in self.calls.values():
            call.raised = raised.__name__ if raised else None

    def run_segment(
        self, hooked: Any, cache: CodeCache, function: FunctionType, values: tuple[Any, ...]
    ) -> Any:
        """Returns the function's result, a hand-off or RUN_UNCOMPILED."""
        compiler = self.twin_of(hooked._compiler) if self.twin_of else hooked._compiler
        entry, tried = self.search(cache, compiler, function, values)
        is_hit = entry is not None
        if entry is None:
            with all_caches.lock:  # Otherwise another thread might drop the new entry at once.
                native = compiler(hooked, cache, function, values)
                entry = next((each for each in cache.all_entries if each.native is native), None)
        if entry is None:  # A finalizer has called `reset`.
            return _runtime.RUN_UNCOMPILED
        for record, call in self.calls.items():
            record.introduce(cache, entry)
            frame = record.frames.get(entry.serial)
            call.segments.append(
                Segment(cache.unique_name, cache.location, tried, frame, is_hit, entry.reason)
            )

        result = entry.native.run(function, values)
        for call in self.calls.values():
            if (segment := call.segments[-1]).entry:
                segment.is_abandoned = result is _runtime.RUN_UNCOMPILED
                segment.step = None if segment.is_abandoned else segment.entry.stub
        return result

    def search(
        self, cache: CodeCache, compiler: Compiler, function: FunctionType, values: tuple[Any, ...]
    ) -> tuple[CacheEntry | None, tuple[Attempt, ...]]:
        """The entry that the hook would run, and the compiled ones that it would try."""
        found, reports = None, dict[CacheEntry, Report]()
        for entry in cache.entries_of(compiler):
            if entry.native not in cache.entries:
                continue  # It was compiled under other switches.
            report = entry.diagnose(function, values)
            for record in self.calls:
                record.introduce(cache, entry)
            if entry.compiled and self.calls:
                reports[entry] = report
            if entry.guards.distance(report) == 0:
                found = entry
                break
        nearest = reports and found not in reports and nearest_of(reports, settings.switches())
        tried = sorted(reports, key=lambda entry: entry is not nearest)
        return found, tuple(
            Attempt(x.compiled.entry, x.failures(reports[x])) for x in tried if x.compiled
        )


@contextlib.contextmanager
def observing(*records: Recording, twin_of: Any = None) -> Iterator[None]:
    """Add to what already observes this thread's calls."""
    outer = _runtime.observer.get(Observer())
    token = _runtime.observer.set(Observer(outer.records + records, twin_of or outer.twin_of))
    try:
        yield
    finally:
        _runtime.observer.reset(token)


@contextlib.contextmanager
def recording_calls(told: list[Event] | None = None) -> Iterator[list[Event]]:
    """Like `events.recording`, with the calls too. Given a record, go on with it."""
    record = Recording([] if told is None else told)
    try:
        with events.listening(record.add), observing(record):
            yield record.events
    finally:
        record.is_open = False
