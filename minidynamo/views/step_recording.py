"""Notes on each instruction, for the stepper. Taken only while somebody is watching.

Describing a value must not read it, or watching would add guards.
"""

import types
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from bytecode import UNSET
from torch.fx import Node

from minidynamo import events
from minidynamo.cache.skip_rules import is_library
from minidynamo.cpython.instructions import NEVER_FALL_THROUGH, Branch, Instruction, Program
from minidynamo.events.tracing import Location
from minidynamo.guards.checks import show
from minidynamo.tracer import values
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.graph import GraphBuilder
from minidynamo.tracer.kinds import PluginFake, is_from_a_tensor
from minidynamo.tracer.trace import RECORDERS
from minidynamo.tracer.values import Lazy, Object, Variable
from minidynamo.views.folding import shorten

MOST_STEPS = 300_000
MOST_ITEMS = 4
MODULE_CALL = "Module._wrapped_call_impl"
"""The function behind `Module.__call__`."""

Running = tuple[tuple[str, str], ...]
"""The path and the class of each module that is being called, outermost first."""


class ListedInstruction(NamedTuple):
    """An instruction of the neutral set, which is the same on every version of Python."""

    name: str
    argument: str
    location: Location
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
    modules: Running
    nodes: tuple[str, ...] = ()
    """The names of the new nodes in the segment's graph, placeholders included."""
    guards: tuple[str, ...] = ()
    """The expressions of the new guards. The entry leaves out those that others imply."""

    @property
    def instruction(self) -> ListedInstruction:
        return self.listing.instructions[self.at]

    @property
    def location(self) -> Location:
        return self.instruction.location


@dataclass(frozen=True)
class SegmentTraced(events.Event):
    """The trace behind the next `FrameCompiled`. Emitted only while somebody is watching."""

    frame: str
    listing: Listing
    start: int
    stop: int | None
    """The instruction that was left to CPython, or None if the trace reached a return."""
    steps: tuple[TracedInstruction, ...]
    """They end early if there would be more than `MOST_STEPS`."""
    end: TracedInstruction
    """The interpreter when it stopped or returned."""


_listings: weakref.WeakKeyDictionary[Program, Listing] = weakref.WeakKeyDictionary()


class StepRecorder:
    def __init__(self) -> None:
        self.steps: list[TracedInstruction] = []
        self.nodes: list[str] = []
        self.guards_seen = 0
        self.expressions: set[str] = set()
        self.shared: dict[Any, Any] = {}
        """Most steps have the same locals as another, and need no copy."""
        self.running: list[Running] = [()]
        """For each frame."""

    def before_instruction(self, frame: Frame) -> None:
        depth = len(frame.trace.frames) - 1
        running = self.running[:depth][-1] if depth else ()
        if frame.program.code.co_qualname == MODULE_CALL:
            running += (describe_module(frame.slots["self"]),)
        self.running[depth:] = [running]
        if len(self.steps) < MOST_STEPS:
            self.close_step(frame)
            self.steps.append(self.state_of(frame, depth))

    def state_of(self, frame: Frame, depth: int) -> TracedInstruction:
        stack = tuple(map(describe, frame.stack))
        slots = tuple((name, describe(value)) for name, value in frame.slots.items())
        stack, slots = (self.shared.setdefault(each, each) for each in (stack, slots))
        place = listing_of(frame.program), frame.current, depth
        return TracedInstruction(*place, stack, slots, self.running[depth])

    def after_node(self, graph: GraphBuilder, node: Node) -> None:
        """Note the modules that are being called, outermost first (Dynamo: `nn_module_stack`)."""
        calls = (at for at in graph.trace.frames if at.program.code.co_qualname == MODULE_CALL)
        node.meta["modules"] = tuple(describe_module(frame.slots["self"]) for frame in calls)
        if not graph.parent:
            self.nodes.append(node.name)
            node.meta["captured"] = node.name

    def finish(self, root: Frame, name: str, has_stopped: bool) -> None:
        self.close_step(root)
        start = self.steps[0].at if self.steps else root.current
        stop = root.current if has_stopped else None
        end = self.state_of(root, 0)
        events.emit(SegmentTraced(name, end.listing, start, stop, tuple(self.steps), end))

    def close_step(self, frame: Frame) -> None:
        """Credit the last step with the nodes and guards that have been added since it began."""
        guards = frame.trace.guards[self.guards_seen :]
        if self.steps and (guards or self.nodes):
            expressions = dict.fromkeys(guard.check.expression for guard in guards)
            new = tuple(each for each in expressions if each not in self.expressions)
            self.steps[-1] = self.steps[-1]._replace(nodes=tuple(self.nodes), guards=new)
            self.expressions.update(new)
            self.guards_seen += len(guards)
            self.nodes.clear()


RECORDERS["instructions"] = StepRecorder


def describe_module(value: Variable) -> tuple[str, str]:
    cls = type(value.real) if isinstance(value, Lazy) else value.cls
    return shorten(value.source.name) if value.source else "", cls.__name__


def listing_of(program: Program) -> Listing:
    if program not in _listings:
        code = program.code
        start = Location(code.co_filename, code.co_firstlineno, code.co_name)
        listed = tuple(list_instruction(each, start) for each in program.instructions)
        _listings[program] = Listing(start, code.co_qualname, is_library(code.co_filename), listed)
    return _listings[program]


def list_instruction(instruction: Instruction, start: Location) -> ListedInstruction:
    name, argument = instruction.name, instruction.argument
    target = argument.target if isinstance(argument, Branch) else None
    match name, argument:
        case _, Branch(when=when):
            text = f"to {target}" if when is None else f"{when} to {target}"
        case "LOAD_CONST", _:
            text = show(argument)
        case "OPERATOR", (function, _):
            text = function.__name__
        case "CALL", (count, keywords):
            text = " ".join([str(count), *(f"{keyword}=" for keyword in keywords)])
        case _:
            text = argument if type(argument) is str else show(argument)
            text = "" if argument is UNSET or argument is None else text
    location = start._replace(line=instruction.line)
    handler = instruction.handler.target if instruction.handler else None
    return ListedInstruction(name, text, location, name not in NEVER_FALL_THROUGH, target, handler)


def first_few(items: list[Variable]) -> str:
    words = ", ".join(describe(item, 0) for item in items[:MOST_ITEMS])
    return f"{words}, ..." if len(items) > MOST_ITEMS else words


def describe(value: Variable, depth: int = 1) -> str:
    """What the tracer knows about a value, in a few words."""
    if isinstance(value, Lazy):
        return describe(value.known, depth) if value.known else f"unread {value.source.name}"
    match value:
        case values.Null():
            return "NULL"
        case values.Constant(real=real):
            return show(real)
        case values.Number():
            return f"{value.cls.__name__} {value.symbolic}"
        case values.Identity():
            return "an id()"
        case values.Computed(fake=fake):
            name = value.node.name if value.node else value.source and value.source.name
            if is_from_a_tensor(value):
                return f"{name}: {value.cls.__name__} {fake}"
            if isinstance(fake, PluginFake):
                return f"{name}: {fake}"
            return f"{name}: {str(fake.dtype).removeprefix('torch.')}{list(fake.shape)}"
        case values.Sequence(items=list() as items) if depth:
            return f"{value.cls.__name__}({first_few(items)})"
        case values.Dict(source=None) if depth:
            keys = [key for key, _ in value.entries.values()]
            return f"{value.cls.__name__} with keys ({first_few(keys)})"
        case Object(fields={"cell_contents": Variable() as contents}) if depth:
            return f"cell of {describe(contents, depth - 1)}"
        case Object(source=None, fields={"__func__": Variable() as function}):
            return f"method {describe(function, 0).removeprefix('function ')}"
        case Object(real=real) if value.source and value.cls is types.FunctionType:
            return f"function {real.__qualname__}"
    name = value.cls.__name__
    return f"{name} {value.source.name}" if value.source else f"new {name}"
