"""A loop over single numbers that has a graph break in it runs natively, as one step.

Each hand-off takes as long as dozens of Python's own operations, and a graph of scalars wins
nothing back. What follows the loop is compiled as usual. Dynamo leaves the whole frame instead.
A function that such a loop calls is left alone too, once it has shown that it is no different.
"""

import operator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from minidynamo.cpython.loops import Loop, loops_around
from minidynamo.tracer.root import RootFrame

INDEXING = (operator.getitem, operator.setitem)


@dataclass
class Work:
    """What the segments of one function were seen to do."""

    lines: set[int] = field(default_factory=set)
    on_arrays: set[int] = field(default_factory=set)
    """The instructions that led to an op on an array or a tensor that has dimensions."""
    on_scalars: set[int] = field(default_factory=set)
    is_idle: bool = False
    """Whether every line has run, and there were ops only on scalars."""

    def add(self, frame: RootFrame) -> None:
        self.lines.update(frame.trace.step_lines)
        for node in frame.trace.graph.graph.nodes:
            if "instruction" in node.meta and (ranks := ranks_of(node)):
                (self.on_arrays if any(ranks) else self.on_scalars).add(node.meta["instruction"])
        has_all_run = all(each.line in self.lines for each in frame.program.instructions)
        self.is_idle = has_all_run and bool(self.on_scalars) and not self.on_arrays

    def idle_loop(self, frame: RootFrame) -> Loop | None:
        """The outermost loop around the break whose turn has ended with nothing worth a graph."""
        for loop in loops_around(frame.program, frame.current):
            has_turned = frame.turns[loop.header] or frame.current in loop.latches
            lines = {frame.program.instructions[index].line for index in loop.body}
            # A branch that has not run yet may have the real work, unless this is about elements.
            is_known = lines <= self.lines or not loop.body.isdisjoint(self.on_scalars)
            if has_turned and is_known and loop.body.isdisjoint(self.on_arrays):
                return loop
        return None


def ranks_of(node: Node) -> list[int]:
    """Of what an op computes with. Taking one element out of an array does not compute on that."""
    operands = node.all_input_nodes[1:] if node.target in INDEXING else node.all_input_nodes
    examples: list[Any] = [each.meta.get("example_value") for each in (node, *operands)]
    return [example.ndim for example in examples if hasattr(example, "ndim")]
