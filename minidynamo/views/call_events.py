"""The events of run time: what each call really did. `watching.recording_calls` asks for them.

One frame under the hook gives `CallStarted`, a `SegmentRan` for its start, a `BreakStubRan` and
another `SegmentRan` for each graph break that it meets, and `CallEnded`. The events of the frames
that it calls come in between. Dynamo has no counterpart.
"""

from dataclasses import dataclass

from minidynamo.events import Event
from minidynamo.events.tracing import GuardFailure, Location


@dataclass(frozen=True)
class CallEvent(Event):
    call: int
    """Tells the frames of one record apart. They are numbered from 0, as they start."""


@dataclass(frozen=True)
class CallStarted(CallEvent):
    cache: str
    """The unique name of the function's start."""
    location: Location
    caller: int | None
    """The frame whose last stub, or whose uncompiled code, made this call. None for the user's."""


@dataclass(frozen=True)
class Attempt:
    """One cache entry whose guards were checked."""

    serial: int
    """As in its `FrameCompiled`, which comes earlier in the record."""
    entry: int
    failures: tuple[GuardFailure, ...]
    """All its guards that failed, in the order of checking. Empty if the entry fitted."""


@dataclass(frozen=True)
class SegmentRan(CallEvent):
    """A function's start or a resume point was entered, and its cache was searched."""

    cache: str
    location: Location
    tried: tuple[Attempt, ...]
    """The compiled entries that were there before, up to the one that fitted."""
    serial: int | None
    """The entry that ran, or None if the rest of the frame ran uncompiled."""
    is_hit: bool
    """False if the compiler had to be called."""
    reason: str = ""
    """Why it ran uncompiled."""

    @property
    def is_compiled(self) -> bool:
        return self.serial is not None


@dataclass(frozen=True)
class SegmentAbandoned(CallEvent):
    """The graph of the last segment raised, so the frame ran uncompiled from that segment on."""


@dataclass(frozen=True)
class BreakStubRan(CallEvent):
    """The last segment handed off. The next `SegmentRan` of this call tells the way out."""

    step: str


@dataclass(frozen=True)
class CallEnded(CallEvent):
    raised: str | None
    """The name of the exception's class, if the frame did not return."""
