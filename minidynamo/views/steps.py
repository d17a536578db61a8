"""Tracing, one instruction at a time, for Python. The report's stepper shows the same steps."""

import itertools
import textwrap
from collections import UserList
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch.fx import Node

from minidynamo.events import Event
from minidynamo.events.tracing import Location
from minidynamo.views.entries import counted, entries_of, of_kind, traced_nodes
from minidynamo.views.listings import argument, declaration, quote, statement
from minidynamo.views.step_recording import ListedInstruction, SegmentTraced, TracedInstruction

MOST_ROWS = 60


def node_in_words(node: Node) -> str:
    if node.op == "placeholder":
        return f"{declaration(node)}  # input"
    if node.op == "output":
        return f"return {argument(node.args[0])}"
    return statement(node, declaration(node))


@dataclass(frozen=True, eq=False, repr=False)
class TracedStep:
    """The tracer just before one instruction, and what that instruction added."""

    number: int
    """Its index among all the steps of the record."""
    frame: str
    """The name of the function or resume point that was being compiled."""
    caller: "TracedStep | None"
    """The instruction that called this one's function, if that was inlined."""
    event: TracedInstruction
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
        rest = len(self) - MOST_ROWS
        return (
            f"{self[:MOST_ROWS]}\n... and {counted(rest, 'step')} more" if rest > 0 else str(self)
        )


def steps_by_entry(record: Iterable[Event]) -> Iterator[Steps]:
    """The steps of each of `entries_of(record)`."""
    numbers = itertools.count()
    for entry in entries_of(record):
        nodes = {node.name: node for node in traced_nodes(entry.events)}
        steps, latest = Steps(), dict[int, TracedStep]()
        for segment in of_kind(entry.events, SegmentTraced)[-1:]:  # Any before it came to nothing.
            for at in segment.steps:
                whose = next(numbers), segment.frame, latest.get(at.depth - 1), at
                place = at.instruction, at.location, at.depth, at.listing.is_library
                made = tuple(nodes[name] for name in at.nodes if name in nodes)
                latest[at.depth] = TracedStep(
                    *whose, *place, at.stack, dict(at.locals), made, at.guards
                )
                steps.append(latest[at.depth])
        yield steps


def steps_of(record: Iterable[Event]) -> Steps:
    return Steps(step for steps in steps_by_entry(record) for step in steps)
