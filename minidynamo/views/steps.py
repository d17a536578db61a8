"""Tracing, one instruction at a time, for Python. The report's stepper shows the same steps."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

from torch.fx import Node

from minidynamo.events import Event
from minidynamo.events.tracing import GraphCaptured, Location
from minidynamo.views.entries import Entry, counted, entries_of, of_kind
from minidynamo.views.listings import argument, declaration, quote, statement
from minidynamo.views.step_events import ListedInstruction, SegmentTraced, TracedInstruction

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
    nodes: tuple[Node, ...]
    event: TracedInstruction

    @property
    def instruction(self) -> ListedInstruction:
        return self.event.instruction

    @property
    def location(self) -> Location:
        return self.event.location

    @property
    def depth(self) -> int:
        return self.event.depth

    @property
    def in_library(self) -> bool:
        return self.event.listing.is_library

    @property
    def stack(self) -> tuple[str, ...]:
        """The symbolic values in words, with the top last."""
        return self.event.stack

    @property
    def locals(self) -> dict[str, str]:
        return dict(self.event.locals)

    @property
    def guards(self) -> tuple[str, ...]:
        return self.event.guards

    def additions(self) -> Iterator[str]:
        yield from (f"+ guard {guard}" for guard in self.guards)
        yield from (f"+ node  {node_in_words(node)}" for node in self.nodes)

    def __repr__(self) -> str:
        lines = [
            f"# {quote(self.location)}",
            f"stack   [{', '.join(self.stack)}]",
            f"locals  {', '.join(f'{name} = {value}' for name, value in self.event.locals)}",
            *self.additions(),
        ]
        heading = f"Step {self.number} of {self.frame}: {self.instruction}"
        return "\n".join([heading, *(f"    {line}".rstrip() for line in lines)])


class Steps(Sequence[TracedStep]):
    """A sequence of steps. `print` shows them all, and `repr` only the first."""

    def __init__(self, steps: Iterable[TracedStep]) -> None:
        self._steps = list(steps)

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, index: int) -> TracedStep: ...
    @overload
    def __getitem__(self, index: slice) -> "Steps": ...
    def __getitem__(self, index: int | slice) -> "TracedStep | Steps":
        return Steps(self._steps[index]) if isinstance(index, slice) else self._steps[index]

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


def traced_nodes(entry: Entry) -> list[Node]:
    graphs = of_kind(entry.events, GraphCaptured)
    return list(graphs[-1].graph_module.graph.nodes) if graphs else []


def steps_by_entry(record: Iterable[Event]) -> Iterator[Steps]:
    """The steps of each of `entries_of(record)`."""
    count = 0
    for entry in entries_of(record):
        nodes = {node.name: node for node in traced_nodes(entry)}
        steps: list[TracedStep] = []
        for segment in of_kind(entry.events, SegmentTraced)[-1:]:  # Any before it came to nothing.
            latest: dict[int, TracedStep] = {}
            for event in segment.steps:
                made = tuple(nodes[name] for name in event.nodes if name in nodes)
                caller = latest.get(event.depth - 1)
                steps.append(TracedStep(count + len(steps), segment.frame, caller, made, event))
                latest[event.depth] = steps[-1]
        count += len(steps)
        yield Steps(steps)


def steps_of(record: Iterable[Event]) -> Steps:
    return Steps(step for steps in steps_by_entry(record) for step in steps)
