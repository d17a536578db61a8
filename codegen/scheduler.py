"""Decide which values of an ATen graph get memory, and list its kernels and calls to ATen.

One walk over the graph. Calls to ATen keep the graph's order, and with it the order of random
numbers and errors. Where each kernel goes among them is decided in `placement.py`. Inductor
makes these choices in `GraphLowering.run_node`.
"""

from typing import cast

import torch
from torch import fx

from minidynamo.codegen import values
from minidynamo.codegen.fusion import may_inline
from minidynamo.codegen.lifetimes import Lifetimes
from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.nests import inlined_work, is_cheap
from minidynamo.codegen.ops import FOLDS
from minidynamo.codegen.placement import Call, Placement, SchedulerNode
from minidynamo.codegen.sizes import elements_of
from minidynamo.codegen.source import Names
from minidynamo.codegen.translation import (
    Translation,
    base_of,
    is_allocation,
    is_view,
    op_of,
    readers_of,
)
from minidynamo.lowering.graphs import is_number

MAX_INLINED = 48
"""How many ops a value may drag into its reader, and how deeply ops may nest there."""


def _elements(node: fx.Node) -> int:
    return elements_of(node.meta["val"])


def _elements_read(node: fx.Node) -> int:
    """By all readers together. If it is more than there are, inlining would repeat work."""
    total, pending = 0, [node]
    while pending:
        read = pending.pop()
        for user in read.users:
            if is_view(user):
                pending.append(user)
            elif not is_number(user):
                results = sum(op_of(each) is user for each in user.users)  # Each may get a kernel.
                total += _elements(read) * max(results, 1)
    return total


class Schedule(Placement):
    """The steps of an ATen graph."""

    def __init__(self, graph: fx.Graph, translation: Translation, names: Names) -> None:
        super().__init__(names)
        self.graph, self.translation = graph, translation
        self._depths: dict[fx.Node, int] = {}
        self._lifetimes = Lifetimes(graph, translation)
        for node in graph.nodes:
            self._visit(node)
        self.steps = self._without_unread_stores()

    def buffer_of(self, node: fx.Node) -> Buffer | None:
        """The buffer that a node is, or is a view of."""
        value = self.translation.values.get(base_of(node))
        return None if value is None else self.realized.get(value)

    def reads(self, step: SchedulerNode) -> list[Buffer]:
        if isinstance(step, Kernel):
            return step.buffers("load")
        return [buffer for node in step.inputs if (buffer := self.buffer_of(node))]

    def _device_of(self, origin: fx.Node) -> torch.device:
        fake = origin.meta["val"]
        fake = fake if isinstance(fake, torch.Tensor) else next(f for f in fake if f is not None)
        return fake.device

    def _visit(self, node: fx.Node) -> None:
        if is_view(node) or is_number(node):
            return  # Neither takes a step: each is spelled out where it is used.
        if op_of(node) not in self.translation.decomposed:
            self._call(node)
            return
        if check := self.translation.checks.get(node):
            checked = node.args[check.argument]
            self._append(Call(node, [checked] if isinstance(checked, fx.Node) else [], check))
        if node in self.translation.values and self._deserves_memory(node):
            self._realize(self.translation.values[node], op_of(node))

    def _deserves_memory(self, node: fx.Node) -> bool:
        value, readers = self.translation.values[node], set(readers_of(node))
        if any(reader not in self.translation.decomposed for reader in readers):
            return True
        if not may_inline():
            return bool(readers)
        ops, _ = inlined_work(value, self.realized)
        depth = 1 + max(
            (self._depths.get(base_of(n), 0) for n in op_of(node).all_input_nodes), default=0
        )
        if max(len(ops), depth) > MAX_INLINED or not FOLDS.keys().isdisjoint(ops):
            return bool(readers)
        if _elements_read(node) > _elements(node) and not is_cheap(value, self.realized):
            return True
        if not self._lifetimes.may_stay_lazy(node):
            self.boundaries[op_of(node)] = "computing it later would keep its operands in memory"
            return True
        self._depths[node] = depth
        return False

    def _call(self, node: fx.Node) -> None:
        if node.target is torch.ops.aten.copy.default:  # It needs only the layout of `self`.
            self._append(Call(node, [cast(fx.Node, node.args[1])]))
        elif node.op in ("call_function", "output"):
            self._append(Call(node, node.all_input_nodes))
        value = self.translation.values.get(node)
        if isinstance(value, values.Tensor):
            self._ready[self._new_buffer(value, node.meta["val"].device)] = len(self._slots) - 1

    def _append(self, call: Call) -> None:
        for base in map(base_of, call.inputs):
            if base in self.translation.values:
                self._realize(self.translation.values[base], op_of(base))
        if not is_allocation(call.node):
            self._last_call = len(self._slots)
        self._slots.append(call)

    def _without_unread_stores(self) -> list[SchedulerNode]:
        """Most buffers were only the way from one kernel to another that it has merged with."""
        steps: list[SchedulerNode] = []
        read: set[Buffer] = set()
        for step in reversed(self._slots):
            if isinstance(step, Kernel):
                step = step.keeping_stores(read.__contains__).coalesced()
                if not step.body:
                    continue
            elif step and is_allocation(step.node) and self.buffer_of(step.node) not in read:
                continue
            if step is not None:
                read.update(self.reads(step))
                steps.append(step)
        return steps[::-1]
