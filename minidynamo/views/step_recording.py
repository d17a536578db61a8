"""Notes on each instruction, for the stepper. Taken only while somebody is watching.

Describing a value must not read it, or watching would add guards.
"""

import types
import weakref
from collections.abc import Iterator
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
from minidynamo.views.listings import node_in_words, quote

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


@dataclass(eq=False, repr=False, slots=True)  # Frozen, it takes five times as long to make.
class TracedInstruction:
    """A step: the tracer just before an instruction, and what was added until the next one."""

    listing: Listing
    at: int
    """The index of the instruction in the listing."""
    depth: int
    """How many inlined calls deep it is."""
    stack: tuple[str, ...]
    """The symbolic values in words, with the top last."""
    slots: tuple[tuple[str, str], ...]
    modules: Running
    node_names: tuple[str, ...] = ()
    """Of the new nodes in the segment's graph, placeholders included."""
    guards: tuple[str, ...] = ()
    """The expressions of the new guards. The entry leaves out those that others imply."""

    # The rest is its place in a whole record, which `steps.py` fills in.
    number: int = 0
    frame: str = ""
    """The name of the function or resume point that was being compiled."""
    caller: "TracedInstruction | None" = None
    """The instruction that called this one's function, if that was inlined."""
    nodes: tuple[Node, ...] = ()

    @property
    def instruction(self) -> ListedInstruction:
        return self.listing.instructions[self.at]

    @property
    def location(self) -> Location:
        return self.instruction.location

    @property
    def locals(self) -> dict[str, str]:
        return dict(self.slots)

    @property
    def in_library(self) -> bool:
        return self.listing.is_library

    def additions(self) -> Iterator[str]:
        yield from (f"+ guard {guard}" for guard in self.guards)
        yield from (f"+ node  {node_in_words(node)}" for node in self.nodes)

    def __repr__(self) -> str:
        lines = [
            f"# {quote(self.location)}",
            f"stack   [{', '.join(self.stack)}]",
            f"locals  {', '.join(f'{name} = {value}' for name, value in self.slots)}",
            *self.additions(),
        ]
        heading = f"Step {self.number} of {self.frame}: {self.instruction}"
        return "\n".join([heading, *(f"    {line}".rstrip() for line in lines)])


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
        self.guards_seen = 0
        self.expressions: set[str] = set()
        self.shared: dict[Any, Any] = {}
        """Most steps have the same locals as another, and need no copy."""
        self.running: list[Running] = [()]
        """Outside all frames, and then in each of them."""

    def before_instruction(self, frame: Frame) -> None:
        depth = len(frame.trace.frames) - 1
        running = self.running[: depth + 1][-1]
        if frame.program.code.co_qualname == MODULE_CALL:
            running += (describe_module(frame.slots["self"]),)
        self.running[depth + 1 :] = [running]
        if len(self.steps) < MOST_STEPS:
            self.credit_guards(frame)
            self.steps.append(self.state_of(frame, depth, running))

    def state_of(self, frame: Frame, depth: int, running: Running) -> TracedInstruction:
        stack = tuple(map(describe, frame.stack))
        slots = tuple((name, describe(value)) for name, value in frame.slots.items())
        stack, slots = (self.shared.setdefault(each, each) for each in (stack, slots))
        listing = listing_of(frame.program)
        return TracedInstruction(listing, frame.current, depth, stack, slots, running)

    def after_node(self, graph: GraphBuilder, node: Node) -> None:
        """Note the modules that are being called, outermost first (Dynamo: `nn_module_stack`)."""
        node.meta["modules"] = self.running[: len(graph.trace.frames) + 1][-1]
        if not graph.parent:
            node.meta["captured"] = node.name
            for step in self.steps[-1:]:
                step.node_names += (node.name,)

    def finish(self, root: Frame, name: str, has_stopped: bool) -> None:
        self.credit_guards(root)
        start = self.steps[0].at if self.steps else root.current
        stop = root.current if has_stopped else None
        end = self.state_of(root, 0, self.running[:2][-1])
        events.emit(SegmentTraced(name, end.listing, start, stop, tuple(self.steps), end))

    def credit_guards(self, frame: Frame) -> None:
        """Give the last step the guards that have been added since it began."""
        if self.steps and (guards := frame.trace.guards[self.guards_seen :]):
            expressions = dict.fromkeys(guard.check.expression for guard in guards)
            self.steps[-1].guards = tuple(x for x in expressions if x not in self.expressions)
            self.expressions.update(expressions)
            self.guards_seen += len(guards)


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
