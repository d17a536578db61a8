"""The steps of tracing as one numbered sequence, for Python, diagram and report."""

import itertools
import textwrap
from collections import UserList
from collections.abc import Iterator
from dataclasses import replace

from minidynamo.views.entries import Entry, Record, counted
from minidynamo.views.listings import quote
from minidynamo.views.step_recording import SegmentTraced, TracedInstruction

MOST_ROWS = 60


class Steps(UserList[TracedInstruction]):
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


def traces_of(record: Record) -> Iterator[tuple[Entry, Steps]]:
    numbers = itertools.count()
    for entry in record.entries():
        nodes, steps = {node.name: node for node in entry.nodes}, Steps()
        latest: dict[int, TracedInstruction] = {}  # At each depth.
        for segment in entry.of_kind(SegmentTraced)[-1:]:  # Any before it came to nothing.
            for recorded in segment.steps:
                step = replace(recorded, number=next(numbers), frame=segment.frame)
                step.nodes = tuple(nodes[name] for name in step.node_names if name in nodes)
                step.caller, latest[step.depth] = latest.get(step.depth - 1), step
                steps.append(step)
        yield entry, steps
