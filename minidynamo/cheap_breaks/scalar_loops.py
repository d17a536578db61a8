"""A loop over single numbers that has a graph break in it runs natively, as one break stub.

Each hand-off takes as long as dozens of Python's own operations, and a graph of scalars wins
nothing back. What follows the loop is compiled as usual. Dynamo leaves the whole frame instead.
A function that such a loop calls is left alone too, once it has shown that it is no different.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from minidynamo.cache.code_cache import BreakStub, CodeCache, all_caches
from minidynamo.cheap_breaks.loop_stubs import loop_code
from minidynamo.cheap_breaks.loops import Loop, loops_around
from minidynamo.cpython.instructions import Program, ResumePoint
from minidynamo.rewrite.hand_off import HAND_OFFS, new_stub
from minidynamo.tracer.breaks import LeaveUncompiled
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
            has_turned = frame.turns[loop.header] or frame.current in loop.latches
            lines = {frame.program.instructions[index].line for index in loop.body}
            # A branch that has not run yet may have the real work, unless this is about elements.
            is_known = lines <= self.lines or not loop.body.isdisjoint(self.on_scalars)
            if has_turned and is_known and loop.body.isdisjoint(self.on_arrays):
                return loop
        return None


def note_work(cache: CodeCache, frame: RootFrame) -> None:
    shared = cache.shared
    shared.work = shared.work or Work()
    shared.work.add(frame)
    shared.is_idle = shared.work.is_idle(frame.program)
    if shared.is_idle:
        all_caches.refresh()  # The entries at the function's start are dead now.


def loop_stub(cache: CodeCache, frame: RootFrame, point: ResumePoint) -> BreakStub | None:
    """For the rest of an idle loop from `point`, if there is one."""
    work, stubs = cache.shared.work, cache.shared.stubs
    if (loop := work.idle_loop(frame)) is None:
        return None
    if (point, loop) not in stubs:
        if made := loop_code(cache.program, point, loop.body):
            stubs[point, loop] = new_stub(cache, point, *made, is_loop=True)
        elif not loop.body.isdisjoint(work.on_scalars):
            raise LeaveUncompiled("a loop over single elements has a graph break")
    return stubs.get((point, loop))


HAND_OFFS.update(segments=note_work, stubs=loop_stub)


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
