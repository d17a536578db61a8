"""The steps of tracing, one by one and summed up by function, for Python, diagram and report."""

import itertools
import textwrap
from collections import Counter, UserList
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from minidynamo.events.tracing import Location
from minidynamo.views.entries import Entry, Record, counted, why_it_breaks
from minidynamo.views.listings import argument, declaration, quote, statement
from minidynamo.views.step_recording import ListedInstruction, Listing, SegmentTraced

MOST_ROWS = 60


def node_in_words(node: Node) -> str:
    if node.op == "placeholder":
        return f"{declaration(node)}  # input"
    if node.op == "output":
        return f"return {argument(node.args[0])}"
    return statement(node, declaration(node))


@dataclass(eq=False, repr=False, slots=True)  # Frozen, it takes five times as long to make.
class TracedStep:
    """The tracer just before one instruction, and what that instruction added."""

    number: int
    """Its index among all the steps of the record."""
    frame: str
    """The name of the function or resume point that was being compiled."""
    caller: "TracedStep | None"
    """The instruction that called this one's function, if that was inlined."""
    listing: Listing
    at: int
    instruction: ListedInstruction
    location: Location
    depth: int
    in_library: bool
    stack: tuple[str, ...]
    """The symbolic values in words, with the top last."""
    locals: dict[str, str]
    nodes: tuple[Node, ...]
    guards: tuple[str, ...]

    def additions(self) -> Iterator[str]:
        yield from (f"+ guard {guard}" for guard in self.guards)
        yield from (f"+ node  {node_in_words(node)}" for node in self.nodes)

    def __repr__(self) -> str:
        lines = [
            f"# {quote(self.location)}",
            f"stack   [{', '.join(self.stack)}]",
            f"locals  {', '.join(f'{name} = {value}' for name, value in self.locals.items())}",
            *self.additions(),
        ]
        heading = f"Step {self.number} of {self.frame}: {self.instruction}"
        return "\n".join([heading, *(f"    {line}".rstrip() for line in lines)])


class Steps(UserList[TracedStep]):
    """A sequence of steps. `print` shows them all, and `repr` only the first."""

    def without_libraries(self) -> "Steps":
        """Only the steps in the user's code: not in torch, NumPy or the standard library."""
        return Steps(step for step in self if not step.in_library)

    def __str__(self) -> str:
        lines, frame, location = [], None, None
        for step in self:
            if step.frame != frame:
                lines.append(f"== {step.frame}")
            indent = " " * (7 + 2 * step.depth)
            if step.location != location:
                lines.append(f"{indent}# {quote(step.location)}")
            frame, location = step.frame, step.location
            instruction = f"{step.number:>5}{indent[5:]}{step.instruction}"
            lines.append(f"{instruction:<40} [{', '.join(step.stack)}]")
            lines += (textwrap.indent(each, f"{indent}  ") for each in step.additions())
        return "\n".join(lines) or "No instruction was traced."

    def __repr__(self) -> str:
        if len(self) <= MOST_ROWS:
            return str(self)
        return f"{self[:MOST_ROWS]}\n... and {counted(len(self) - MOST_ROWS, 'step')} more"


Traces = list[tuple[Entry, Steps]]


def traces_of(record: Record) -> Traces:
    traces, numbers = [(entry, Steps()) for entry in record.entries()], itertools.count()
    for entry, steps in traces:
        nodes, latest = {node.name: node for node in entry.nodes}, dict[int, TracedStep]()
        for segment in entry.of_kind(SegmentTraced)[-1:]:  # Any before it came to nothing.
            for at in segment.steps:
                whose = next(numbers), segment.frame, latest.get(at.depth - 1), at.listing, at.at
                place = at.instruction, at.location, at.depth, at.listing.is_library
                made = tuple(nodes[name] for name in at.nodes if name in nodes)
                steps.append(TracedStep(*whose, *place, at.stack, dict(at.locals), made, at.guards))
                latest[at.depth] = steps[-1]
    return traces


@dataclass(eq=False)
class Function:
    """What all traces together did in one code object. The keys are indices of instructions."""

    listing: Listing
    traced: dict[int, TracedStep] = field(default_factory=dict)
    starts: dict[int, str] = field(default_factory=dict)
    breaks: dict[int, str] = field(default_factory=dict)
    nodes: dict[int, list[str]] = field(default_factory=dict)
    """The ops that an instruction added to a graph, the first time that it added any."""
    times: Counter[int] = field(default_factory=Counter)
    """How often it added any in one trace. A recompile is no turn of a loop."""


def functions_of(traces: Traces) -> list[Function]:
    functions: dict[Listing, Function] = {}

    def enter(listing: Listing) -> Function:
        return functions.get(listing) or functions.setdefault(listing, Function(listing))

    for entry, steps in traces:
        for segment in entry.of_kind(SegmentTraced)[-1:]:
            root = enter(segment.listing)
            root.starts[segment.start] = entry.frame.name if entry.frame.start else "start"
            if segment.stop is not None:
                root.breaks[segment.stop] = why_it_breaks(entry.frame)
        running: list[tuple[Function, int, list[str]]] = []  # The calls that are being inlined.
        times = Counter[tuple[Function, int]]()
        for step in steps:
            running[step.depth :] = [(enter(step.listing), step.at, [])]
            functions[step.listing].traced.setdefault(step.at, step)
            for node in (each for each in step.nodes if each.op != "placeholder"):
                for caller, index, made in running:
                    times[caller, index] += not made
                    caller.times[index] = max(caller.times[index], times[caller, index])
                    made.append(node.name)
                    caller.nodes.setdefault(index, made)
    return [*functions.values()]
