"""The events of the front end: frames, guards, graphs, breaks and recompiles."""

import functools
import linecache
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import GraphModule

from minidynamo.events import Event


class Location(NamedTuple):
    filename: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.line).strip()

    def __str__(self) -> str:
        return f'File "{self.filename}", line {self.line}, in {self.function}'


def format_stack(stack: Iterable[Location]) -> str:
    """The lines of a Python traceback, outermost frame first."""
    return "".join(f"  {location}\n    {location.source}\n" for location in stack)


@functools.lru_cache(maxsize=1024)
def parse_stack(text: str | None) -> tuple[Location, ...]:
    """The reverse of `format_stack`."""
    frames = re.findall(r'^  File "(.*)", line (\d+), in (.*)$', text or "", re.MULTILINE)
    return tuple(Location(filename, int(line), function) for filename, line, function in frames)


@dataclass(frozen=True)
class FrameCompiled(Event):
    """A cache entry was made for a function's start, or for a resume point."""

    name: str
    location: Location
    entry: int
    """Its number among the entries of that place, from 0."""
    rewritten_source: str
    graph: str | None
    """The name of its graph, if it has one."""
    resumes: tuple[str, ...]
    """The names of the resume points that it may hand off to."""
    cache: str = ""
    """The unique name of its code cache. For a resume point it is `name`."""
    serial: int = 0
    """A number that no other entry has. It is for looking up, and not for showing."""
    is_earlier: bool = False
    """Whether it was compiled before the recording began, and is told because a call tried it."""
    graph_break: "GraphBreak | None" = None
    """Why it hands off, even if that break has been reported before."""

    # The rest is `described` only for a watcher.
    guards: tuple[Any, ...] = ()
    rewritten_bytecode: tuple[Any, ...] = ()
    start: Any = None
    """The resume point at which it starts. None for a function's start."""
    stub: Any = None
    """The break stub to which it hands off. None if it returns."""


@dataclass(frozen=True)
class GraphCaptured(Event):
    name: str
    frame: str
    graph_module: GraphModule

    @property
    def op_count(self) -> int:
        return sum(node.op.startswith("call") for node in self.graph_module.graph.nodes)


@dataclass(frozen=True)
class GraphBreak(Event):
    """Emitted once for each distinct break, however many frames and entries it cuts."""

    kind: str
    reason: str
    remedy: str
    stack: tuple[Location, ...]

    @property
    def key(self) -> tuple[Location, str]:
        """The same for a break in a callee, whether that was inlined or had a frame of its own."""
        return self.stack[-1], self.reason

    def __str__(self) -> str:
        return f"{self.reason}\n{format_stack(self.stack)}  Remedy: {self.remedy}"


@dataclass(frozen=True)
class GuardFailure:
    guard: Any
    """As it is `described`. None if nobody was watching."""
    subject: str
    old: str
    new: str

    def __str__(self) -> str:
        return f"{self.subject} was {self.old}, is now {self.new}"


@dataclass(frozen=True)
class Recompiled(Event):
    """No entry fitted a call. `failures` are all the failing guards of the nearest entry."""

    frame: str
    nearest_entry: int
    failures: tuple[GuardFailure, ...]
    cache: str = ""


@dataclass(frozen=True)
class FrameSkipped(Event):
    """A frame runs uncompiled on purpose, for example because it has nothing to do with tensors."""

    frame: str
    reason: str
    cache: str = ""


@dataclass(frozen=True)
class Fallback(Event):
    """A frame runs uncompiled after a fault in minidynamo, or past the recompile limit."""

    frame: str
    reason: str


@dataclass(frozen=True)
class SizeFixed(Event):
    """A symbolic size or number had to be made a constant after all."""

    condition: str
    operation: str
    location: Location
