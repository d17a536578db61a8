"""The story of each call: what was tried, and what really ran. `watching.py` writes it.

A call has a segment for its start, and one more for each graph break that it meets. Dynamo has no
counterpart.
"""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled, GuardFailure, Location
from minidynamo.views.entries import few, is_ours, name_of, place
from minidynamo.views.folding import shorten
from minidynamo.views.listings import quote
from minidynamo.views.records import BreakStubRecord
from minidynamo.views.text import section

MOST_FAILURES_TOLD = 3


@dataclass(frozen=True)
class Attempt:
    """One cache entry whose guards were checked."""

    entry: int
    failures: tuple[GuardFailure, ...]
    """All its guards that failed, in the order of checking. Empty if the entry fitted."""

    @property
    def reasons(self) -> list[str]:
        return few([shorten(str(each)) for each in self.failures], MOST_FAILURES_TOLD)


@dataclass(eq=False)
class Segment:
    """A stretch of a call: from its start or a resume point, to its end or the next break."""

    name: str
    location: Location
    tried: tuple[Attempt, ...]
    """The entries whose guards were checked, each with those that failed. If none fitted, the
    nearest comes first."""
    entry: FrameCompiled | None = field(repr=False)
    """The entry that ran, or None if the rest of the call ran uncompiled."""
    is_hit: bool
    """False if the compiler had to be called."""
    reason: str
    """Why it ran uncompiled."""
    step: BreakStubRecord | None = field(default=None, repr=False)
    """The instruction that it left to CPython, if it ended in a graph break."""
    callees: list["Call"] = field(default_factory=list, repr=False)
    """What that instruction, or the uncompiled code, called."""
    is_abandoned: bool = False
    """Whether its graph raised, so that the call went on uncompiled from the segment's start."""

    @property
    def is_compiled(self) -> bool:
        return self.entry is not None and not self.is_abandoned

    @property
    def failures(self) -> list[GuardFailure]:
        return [failure for attempt in self.tried for failure in attempt.failures]

    @property
    def title(self) -> str:
        return name_of(self.entry) if self.entry and is_ours(self.location) else self.name

    @property
    def outcome(self) -> str:
        if self.entry is None:
            return f"ran uncompiled: {self.reason}".removesuffix(": ")
        found = "hit" if self.is_hit else "compiled"
        ran = f"ran {self.entry.graph}" if self.entry.graph else "no tensor ops"
        after = ", which raised, so it ran again uncompiled" if self.is_abandoned else ""
        return f"{found} entry {self.entry.entry}, {ran}{after}"

    def lines(self) -> Iterator[str]:
        yield f"{self.title}: {self.outcome}"
        told = len(self.tried) if self.is_hit and self.entry else 1
        for attempt in self.tried[:told]:
            yield from (f"    entry {attempt.entry} missed: {each}" for each in attempt.reasons)
        if others := [str(each.entry) for each in self.tried[told:]]:
            yield f"    further off: entry {', '.join(few(others, 8))}"
        if self.step:
            yield f"graph break at {quote(self.step.location)}"
        yield from (textwrap.indent(str(callee), "    ") for callee in self.callees)


@dataclass(eq=False)
class Call:
    """One call of a function under the frame hook. Print it for its story."""

    name: str
    location: Location
    segments: list[Segment] = field(default_factory=list)
    raised: str | None = None
    """The name of the exception's class, if it did not return."""

    @property
    def title(self) -> str:
        return self.segments[0].title if is_ours(self.location) and self.segments else self.name

    @property
    def resumes(self) -> list[str]:
        """The resume points that it entered, in order."""
        return [segment.name for segment in self.segments[1:]]

    @property
    def is_compiled(self) -> bool:
        """Whether all its segments ran compiled. Its callees speak for themselves."""
        return bool(self.segments) and all(segment.is_compiled for segment in self.segments)

    def walk(self) -> Iterator["Call"]:
        """This call, and all that it led to."""
        yield self
        for segment in self.segments:
            for callee in segment.callees:
                yield from callee.walk()

    def __str__(self) -> str:
        heading = self.title if is_ours(self.location) else f"{self.title} ({place(self.location)})"
        lines = []
        for text, times in Counter("\n".join(each.lines()) for each in self.segments).items():
            first, *others = text.split("\n")  # A loop with a break goes the same way many times.
            lines += [f"{first} ({times} times)" if times > 1 else first, *others]
        return section(heading, [*lines, f"raised {self.raised}"] if self.raised else lines)


@dataclass(frozen=True)
class CallStarted(Event):
    """The user made a call. Its story grows until it ends, and holds those that it leads to."""

    call: Call


def calls_of(record: Iterable[Event]) -> list[Call]:
    return [event.call for event in record if isinstance(event, CallStarted)]


def in_runs(calls: list[Call]) -> Iterator[tuple[str, Call]]:
    """Calls in a row that went the same way are told once, under their numbers."""
    for _, group in itertools.groupby(enumerate(calls, 1), lambda pair: str(pair[1])):
        (first, call), *alike = group
        yield f"Calls {first} to {alike[-1][0]}" if alike else f"Call {first}", call


def stories(calls: list[Call]) -> Iterator[str]:
    return (f"{which}: {call}" for which, call in in_runs(calls))
