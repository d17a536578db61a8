"""The events of the front end: frames, guards, graphs, breaks and recompiles."""

import enum
import linecache
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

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


def parse_stack(text: str | None) -> tuple[Location, ...]:
    """The reverse of `format_stack`."""
    frames = re.findall(r'^  File "(.*)", line (\d+), in (.*)$', text or "", re.MULTILINE)
    return tuple(Location(filename, int(line), function) for filename, line, function in frames)


class GuardKind(enum.Enum):
    """What a guard asks."""

    TENSOR = "a tensor's dtype, device, sizes and strides"
    TYPE = "an object's class"
    VALUE = "a constant, such as a number, a string, True or None"
    LENGTH = "a container's length"
    CONDITION = "a relation among symbolic sizes and numbers"
    IDENTITY = "that it is one fixed object, such as a function's code"
    PRESENCE = "whether a key or an attribute is there"
    ALIASING = "whether paths lead to the same object"


class GuardOrigin(enum.Enum):
    """What kind of place the guarded object is read from."""

    INPUT = "an argument or closure variable, or what it holds"
    NAMESPACE = "a global, a builtin or an attribute of a class or Python module, or what it holds"
    FUNCTION = "the code or the defaults of a function that was inlined"
    STATE = "global state, such as grad mode"


@dataclass(frozen=True)
class GuardRecord:
    expression: str
    """A Python expression that is true for as long as the compiled code may be used."""
    path: tuple[str, ...]
    """The objects on the way to the guarded one, from an argument or other root down to it."""
    location: Location
    """The user's line that was being traced."""
    in_library: bool
    """Whether library code that this line called, rather than the line itself, read the value."""
    kind: GuardKind = GuardKind.VALUE
    origin: GuardOrigin = GuardOrigin.INPUT
    expected: str = ""
    """What it wants in short, without the subject: a class, a value, a tensor's description."""

    def __str__(self) -> str:
        return self.expression


class BytecodeLine(NamedTuple):
    """One real instruction of generated code."""

    offset: int
    name: str
    argument: str
    line: int | None
    target: int | None
    """The offset to which it may jump."""

    def __str__(self) -> str:
        return f"{self.offset:>4} {self.name:<22} {self.argument}".rstrip()


@dataclass(frozen=True)
class ResumeRecord:
    """A resume point, and the resume function that runs from there if nothing compiled does."""

    name: str
    location: Location
    live: tuple[str, ...]
    """The names of the values that it is handed: locals, then slots of the stack."""
    source: str
    """The original function's source, with comments that mark the entry point and live values."""
    bytecode: tuple[BytecodeLine, ...]


@dataclass(frozen=True)
class BreakStubRecord:
    """The one instruction that runs natively at a graph break."""

    name: str
    """As in the rewritten frame. No other step of that function has it."""
    location: Location
    instruction: str
    bytecode: tuple[BytecodeLine, ...]
    exits: tuple[tuple[str, ResumeRecord], ...]
    """Each way out ("next", "jump" or "exception"), and where it leads."""


@dataclass(frozen=True)
class FrameCompiled(Event):
    """A cache entry was made for a function's start, or for a resume point."""

    name: str
    location: Location
    entry: int
    """Its number among the entries of that place, from 0."""
    guards: tuple[GuardRecord, ...]
    """Empty when nobody is watching."""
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

    # Like the guards, these are only filled in while somebody is watching.
    rewritten_bytecode: tuple[BytecodeLine, ...] = ()
    start: ResumeRecord | None = None
    """The resume point at which it starts. None for a function's start."""
    step: BreakStubRecord | None = None
    """The step to which it hands off. None if it returns."""

    @property
    def label(self) -> str:
        return f"{self.cache}_{self.entry}"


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
    guard: GuardRecord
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
