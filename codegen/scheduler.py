"""Decide which values get memory, and put the kernels and the calls to ATen in order.

One walk over the graph. Calls to ATen keep the graph's order, and with it the order of random
numbers and errors. Each new kernel tries to merge with the last step that it depends on, which
can never form a cycle. Inductor's `Scheduler` searches among all pairs instead.
"""

import contextlib
from dataclasses import dataclass
from typing import cast

import torch
from torch import fx

from minidynamo.codegen import values
from minidynamo.codegen.decompositions import Checked
from minidynamo.codegen.fusion import Refused, may_inline, merge
from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.nests import build_nests, inlined_work, is_cheap
from minidynamo.codegen.ops import FOLDS
from minidynamo.codegen.sizes import contiguous_strides, elements_of
from minidynamo.codegen.source import Names
from minidynamo.codegen.translation import (
    Translation,
    base_of,
    is_allocation,
    is_view,
    op_of,
    readers_of,
)
from minidynamo.codegen.values import Value
from minidynamo.lowering.graphs import is_number

MAX_INLINED = 48
"""How many ops a value may drag into its reader, and how deeply ops may nest there."""

WINDOW = 24
"""How many steps back a kernel looks for others to merge with, so that compiling stays linear."""


@dataclass(eq=False)
class Call:
    """A node of the graph that runs as it is, or with `check` only the test that it is valid."""

    node: fx.Node
    inputs: list[fx.Node]
    check: Checked | None = None


Step = Kernel | Call


def _elements(node: fx.Node) -> int:
    return elements_of(node.meta["val"])


def _elements_read(node: fx.Node) -> int:
    """By all readers together. If it is more than there are, inlining would repeat work."""

    def read_by(user: fx.Node) -> int:
        if is_view(user):
            return _elements_read(user)
        results = sum(op_of(each) is user for each in user.users)  # Each may get its own kernel.
        return _elements(node) * max(results, 1)

    return sum(read_by(user) for user in node.users if not is_number(user))


class Placement:
    """The steps so far. It knows values and kernels, and so serves NumPy's graphs as well."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.realized: dict[Value, Buffer] = {}
        self.boundaries: dict[fx.Node | None, str] = {}
        """For an op whose result passes from one kernel to another, the reason."""
        self._origins: dict[Buffer, fx.Node | None] = {}
        self._slots: list[Step | None] = []
        self._ready: dict[Buffer, int] = {}
        """The slot of the last step that writes each buffer."""

    def reads(self, step: Step) -> list[Buffer]:
        assert isinstance(step, Kernel)
        return step.buffers("load")

    def _device_of(self, origin: fx.Node) -> torch.device:
        return torch.device("cpu")

    def _new_buffer(self, value: Value, device: torch.device) -> Buffer:
        if isinstance(value, values.Tensor) and value.node is not None:
            name = self.names.of(value.node)
        else:
            name = self.names.fresh("buffer")
        strides = (
            value.strides if isinstance(value, values.Tensor) else contiguous_strides(value.shape)
        )
        self.realized[value] = Buffer(name, value.shape, strides, value.dtype, device)
        return self.realized[value]

    def _realize(self, value: Value, origin: fx.Node | None, reason: str = "") -> None:
        if value in self.realized:
            return
        if isinstance(value, values.Tensor) and value.node is not None:
            origin = op_of(value.node)
        assert origin is not None
        buffer = self._new_buffer(value, self._device_of(origin))
        self._origins[buffer] = origin
        if reason:
            self.boundaries[origin] = reason
        for kernel in build_nests(value, buffer, origin, self.realized, self._realize):
            self._place(kernel)

    def _place(self, kernel: Kernel) -> None:
        """Merge a new kernel into its last producer or a sibling, or else append it."""
        earliest = max((self._ready[buffer] for buffer in kernel.buffers("load")), default=-1)
        for slot in self._partners(kernel, earliest):
            with contextlib.suppress(Refused):
                kernel = self._merge(self._slots[slot], kernel)
                break
        else:
            slot = len(self._slots)
            self._slots.append(None)
        self._slots[slot] = kernel = self._absorb_producers(kernel, slot)
        for buffer in kernel.buffers("store"):
            self._ready[buffer] = max(slot, self._ready.get(buffer, slot))

    def _partners(self, kernel: Kernel, earliest: int) -> list[int]:
        """The kernels from `earliest` on with which `kernel` would save a trip to memory."""
        large = {b for b in kernel.buffers("load", "store") if b.elements >= kernel.elements()}
        partners = []
        for slot in range(len(self._slots) - 1, max(earliest, len(self._slots) - WINDOW) - 1, -1):
            step = self._slots[slot] if slot >= 0 else None
            if isinstance(step, Call) and not is_allocation(step.node):
                break  # Running a sibling before this call would hold its memory for longer.
            if isinstance(step, Kernel) and large.intersection(step.buffers("load", "store")):
                partners.append(slot)
        producer = self._slots[earliest] if earliest >= 0 else None
        if isinstance(producer, Kernel) and set(self.reads(kernel)) & set(
            producer.buffers("store")
        ):
            partners.insert(0, earliest)
        return list(dict.fromkeys(partners))

    def _absorb_producers(self, kernel: Kernel, slot: int) -> Kernel:
        """Pull down the kernels that feed this one, where no step in between reads them."""
        read_between: set[Buffer] = set()
        for earlier in range(slot - 1, max(slot - WINDOW, 0) - 1, -1):
            step = self._slots[earlier]
            if step is None:
                continue
            written = set(step.buffers("store")) if isinstance(step, Kernel) else set()
            if written & set(kernel.buffers("load")) and not written & read_between:
                with contextlib.suppress(Refused):
                    kernel = self._merge(step, kernel)
                    self._slots[earlier] = None
                    continue
            read_between.update(self.reads(step))
        return kernel

    def _merge(self, first: Step | None, second: Kernel) -> Kernel:
        assert isinstance(first, Kernel)
        try:
            return merge(first, second)
        except Refused as refused:
            for buffer in set(first.buffers("store")) & set(second.buffers("load")):
                self.boundaries.setdefault(self._origins[buffer], str(refused))
            raise


class Schedule(Placement):
    """The steps of an ATen graph."""

    def __init__(self, graph: fx.Graph, translation: Translation, names: Names) -> None:
        super().__init__(names)
        self.graph, self.translation = graph, translation
        self._depths: dict[fx.Node, int] = {}
        for node in graph.nodes:
            self._visit(node)
        self.steps = self._without_unread_stores()

    def buffer_of(self, node: fx.Node) -> Buffer | None:
        """The buffer that a node is, or is a view of."""
        value = self.translation.values.get(base_of(node))
        return None if value is None else self.realized.get(value)

    def reads(self, step: Step) -> list[Buffer]:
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
        self._slots.append(call)

    def _without_unread_stores(self) -> list[Step]:
        """Most buffers were only the way from one kernel to another that it has merged with."""
        steps: list[Step] = []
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
