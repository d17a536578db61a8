"""Whether a loop, or a function that one calls, computes only on single numbers.

A graph of scalars wins nothing back of what its breaks cost, whatever the backend.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from minidynamo.cheap_breaks.loops import Loop, loops_around
from minidynamo.cpython.instructions import Program
from minidynamo.tracer.kinds import PluginFake
from minidynamo.tracer.root import RootFrame

INDEXING = (operator.getitem, operator.setitem)
FEW_ELEMENTS = 16
"""An array this small, such as a point, counts as a scalar: NumPy's time is all in the call."""


@dataclass
class Work:
    """What the segments of one function were seen to do."""

    lines: set[int] = field(default_factory=set)
    on_arrays: set[int] = field(default_factory=set)
    """The instructions that led to an op on more than scalars."""
    on_scalars: set[int] = field(default_factory=set)

    def add(self, frame: RootFrame) -> None:
        self.lines.update(frame.trace.step_lines)
        for node in frame.trace.graph.graph.nodes:
            if "instruction" in node.meta and (examples := computed_with(node)):
                kind = self.on_scalars if all(map(is_scalar, examples)) else self.on_arrays
                kind.add(node.meta["instruction"])

    def is_idle(self, program: Program) -> bool:
        """Whether every line has run, and there were ops only on scalars."""
        has_all_run = all(each.line in self.lines for each in program.instructions)
        return has_all_run and bool(self.on_scalars) and not self.on_arrays

    def idle_loop(self, frame: RootFrame) -> Loop | None:
        """The outermost loop around the break whose turn has ended with nothing worth a graph."""
        for loop in loops_around(frame.program, frame.current):
            lines = {frame.program.instructions[index].line for index in loop.body}
            # A branch that has not run yet may have the real work, unless this is about elements.
            is_known = lines <= self.lines or not loop.body.isdisjoint(self.on_scalars)
            if has_turned(frame, loop) and is_known and loop.body.isdisjoint(self.on_arrays):
                return loop
        return None


def has_turned(frame: RootFrame, loop: Loop) -> bool:
    return bool(frame.turns[loop.header]) or frame.current in loop.latches


def computed_with(node: Node) -> list[Any]:
    """The arrays and tensors of an op. Indexing does not compute on what it indexes, and a view
    says nothing about the work to come."""
    is_indexing = node.target in INDEXING
    operands = node.all_input_nodes[1:] if is_indexing else node.all_input_nodes
    result = node.meta["example_value"]
    examples = [each.meta.get("example_value") for each in operands]  # A subgraph has none.
    if not is_indexing or getattr(result, "ndim", None) == 0:
        examples.append(result)
    return [example for example in examples if isinstance(example, PluginFake | Tensor)]


def is_scalar(example: Any) -> bool:
    if isinstance(example, PluginFake):
        return math.prod(example.shape) <= FEW_ELEMENTS
    return example.ndim == 0
