"""What the symbolic interpreter did, one instruction at a time."""

from dataclasses import dataclass
from typing import NamedTuple

from minidynamo.events import Event
from minidynamo.events.tracing import Location


class ListedInstruction(NamedTuple):
    """An instruction of the neutral set, which is the same on every version of Python."""

    name: str
    argument: str
    line: int
    falls_through: bool
    target: int | None
    """The index of the instruction that it may jump to."""
    handler: int | None
    """The index of the instruction that an exception would go to."""

    def __str__(self) -> str:
        return f"{self.name} {self.argument}".rstrip()


@dataclass(frozen=True, eq=False)
class Listing:
    """The instructions of one code object. There is one listing for each."""

    location: Location
    qualified_name: str
    is_library: bool
    instructions: tuple[ListedInstruction, ...]


class TracedInstruction(NamedTuple):
    """The interpreter just before an instruction, and what was added until the next step."""

    listing: Listing
    at: int
    """The index of the instruction in the listing."""
    depth: int
    """How many inlined calls deep it is."""
    stack: tuple[str, ...]
    locals: tuple[tuple[str, str], ...]
    nodes: tuple[str, ...]
    """The names of the new nodes in the segment's graph, placeholders included."""
    guards: tuple[str, ...]
    """The expressions of the new guards. The entry leaves out those that others imply."""

    @property
    def instruction(self) -> ListedInstruction:
        return self.listing.instructions[self.at]

    @property
    def location(self) -> Location:
        return self.listing.location._replace(line=self.instruction.line)


@dataclass(frozen=True)
class SegmentTraced(Event):
    """The trace behind the next `FrameCompiled`. Emitted only while somebody is watching."""

    frame: str
    listing: Listing
    start: int
    stop: int | None
    """The instruction that was left to CPython, or None if the trace reached a return."""
    steps: tuple[TracedInstruction, ...]
    """They end early if there would be more than `step_recording.MOST_STEPS`."""
