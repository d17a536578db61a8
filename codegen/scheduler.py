"""Give values memory, and order their kernels and the calls to ATen (Inductor: `scheduler.py`).

`GraphScheduler` walks the graph once, and chooses which values deserve memory. Calls to ATen keep
the graph's order, and with it the order of random numbers and errors.

`Scheduler` finds each new kernel a place. It tries to merge it with the last step that it depends
on, or with a later one that touches the same data. Neither can form a cycle. Inductor searches
among all pairs instead.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from minidynamo.codegen.decompositions import Checked
from minidynamo.codegen.fusion import Refused, merge
from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.nests import InlinedWork, build_nests, inlined_work, may_inline
from minidynamo.codegen.ops import FOLDS
from minidynamo.codegen.sizes import Shape, contiguous_strides, elements_of
from minidynamo.codegen.source import Names
from minidynamo.codegen.translation import Translation, base_of, is_strided_view, readers_of
from minidynamo.codegen.values import Reduction, TensorBox, Value
from minidynamo.lowering.graphs import is_number, maker_of
from minidynamo.plugins import Table
from minidynamo.tensors.operators import overloads, tensors_in

MOST_HELD = 3
"""How many times its own size a value may keep alive while only other kernels run."""

LIFETIMES: Table[str, Callable[[fx.Graph, Translation], Any]] = Table("lifetimes")
"""Under "bounded", a class whose `may_stay_lazy(node, work)` keeps few temporaries alive."""

MAX_INLINED = 48
"""How many primitives a value may drag into its reader."""

WINDOW = 24
"""How many steps back a kernel looks for others to merge with, so that compiling stays linear."""

_ALLOCATIONS = frozenset(overloads("empty empty_like empty_strided new_empty new_empty_strided"))


@dataclass(eq=False)
class ExternCall:
    """A node of the graph that runs as it is, or with `check` only the test that it is valid."""

    node: fx.Node
    inputs: list[fx.Node]
    check: Checked | None = None


SchedulerNode = Kernel | ExternCall


def _is_call(step: SchedulerNode) -> bool:
    """One that does more than allocate."""
    return isinstance(step, ExternCall) and step.node.target not in _ALLOCATIONS


class Scheduler:
    """The steps so far. A slot is empty once its kernel has merged into a later one."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.realized: dict[Value, Buffer] = {}
        self.boundaries: dict[fx.Node | None, str] = {}
        """For an op whose result passes from one kernel to another, the reason."""
        self._slots: list[SchedulerNode | None] = []
        self._ready: dict[Buffer, int] = {}
        """The slot of the last step that writes each buffer. An input has -1."""
        self._last_call = -1
        self._hosts: set[int] = set()
        """The slots into which a kernel has moved from beyond a call, and no other may."""

    def reads(self, step: SchedulerNode) -> list[Buffer]:
        assert isinstance(step, Kernel)
        return step.buffers("load")

    def _new_buffer(self, value: Value, device: torch.device) -> Buffer:
        if isinstance(value, TensorBox):
            node, strides = value.node, value.strides
        else:
            node, strides = None, contiguous_strides(value.shape)
        name = self.names.of(node) if node else self.names.fresh("buffer")
        self.realized[value] = Buffer(name, value.shape, strides, value.dtype, device)
        return self.realized[value]

    def _realize(self, value: Value, origin: fx.Node | None, reason: str = "") -> None:
        if value in self.realized:
            return
        if isinstance(value, TensorBox) and value.node is not None:
            origin = maker_of(value.node)
        assert origin is not None
        fakes = tensors_in(origin.meta.get("val"))  # A call on arrays has none.
        buffer = self._new_buffer(value, fakes[0].device if fakes else torch.device("cpu"))
        if reason:
            self.boundaries[origin] = reason
        if isinstance(value, TensorBox) and self._is_new_reduction(value.inputs[0], value.shape):
            value = value.inputs[0]  # It needs memory anyway, and this will do.
            self.realized[value] = buffer
        for kernel in build_nests(value, buffer, origin, self.realized, self._realize):
            self._place(kernel)

    def _is_new_reduction(self, value: Value, shape: Shape) -> bool:
        return isinstance(value, Reduction) and value.shape == shape and value not in self.realized

    def _place(self, kernel: Kernel) -> None:
        """Append a kernel, or merge it with those before it."""
        slot = len(self._slots)
        if any(isinstance(step, Kernel) for step in reversed(self._slots)):
            kernel, slot = self._join_partner(kernel)
            kernel = self._absorb_producers(kernel, slot)
        if slot == len(self._slots):
            self._slots.append(None)
        self._slots[slot] = kernel
        for buffer in kernel.buffers("store"):
            self._ready[buffer] = max(slot, self._ready.get(buffer, slot))

    def _join_partner(self, kernel: Kernel) -> tuple[Kernel, int]:
        """A kernel and its slot: merged with its last producer or a sibling, if one agrees."""
        earliest = max((self._ready[buffer] for buffer in kernel.buffers("load")), default=-1)
        for slot in self._partners(kernel, earliest):
            with contextlib.suppress(Refused):
                merged = self._merge(self._slots[slot], kernel)
                if slot < self._last_call:
                    self._hosts.add(slot)
                return merged, slot
        return kernel, len(self._slots)

    def _partners(self, kernel: Kernel, earliest: int) -> list[int]:
        """The kernels from `earliest` on with which `kernel` would save a trip to memory."""
        large = {b for b in kernel.buffers("load", "store") if b.elements >= kernel.elements()}
        partners = []
        # Running before a call would hold the kernel's results in memory for longer.
        first = max(earliest, self._last_call + 1, len(self._slots) - WINDOW)
        for slot in reversed(range(first, len(self._slots))):
            step = self._slots[slot]
            if isinstance(step, Kernel) and large.intersection(step.buffers("load", "store")):
                partners.append(slot)
        # A producer may still take one such kernel, but not all the turns of a loop.
        producer = self._slots[earliest] if earliest >= 0 and earliest not in self._hosts else None
        needed = set(kernel.buffers("load"))
        if isinstance(producer, Kernel) and needed.intersection(producer.buffers("store")):
            partners.insert(0, earliest)
        return list(dict.fromkeys(partners))

    def _absorb_producers(self, kernel: Kernel, slot: int) -> Kernel:
        """Pull down the kernels that feed this one, where no step in between reads them."""
        read_between: set[Buffer] = set()
        most_held = math.inf
        for earlier in range(slot - 1, max(slot - WINDOW, 0) - 1, -1):
            step = self._slots[earlier]
            if step is None:
                continue
            written = set(step.buffers("store")) if isinstance(step, Kernel) else set()
            is_movable = written & set(kernel.buffers("load")) and not written & read_between
            if is_movable and self._held_by(step, kernel) <= most_held:
                with contextlib.suppress(Refused):
                    kernel = self._merge(step, kernel)
                    self._slots[earlier] = None
                    continue
            read_between.update(self.reads(step))
            most_held = min(most_held, 1 if _is_call(step) else MOST_HELD)
        return kernel

    def _held_by(self, producer: Any, reader: Kernel) -> float:
        """The temporaries that a kernel keeps alive by running late, over what it hands on."""
        needed = set(reader.buffers("load"))
        freed = [b for b in producer.buffers("load") if self._ready[b] >= 0 and b not in needed]
        made = needed.intersection(producer.buffers("store"))
        return sum(each.elements for each in freed) / max(sum(each.elements for each in made), 1)

    def _merge(self, first: SchedulerNode | None, second: Kernel) -> Kernel:
        assert isinstance(first, Kernel)
        try:
            return merge(first, second)
        except Refused as refused:
            for each in first.body:
                if each.op == "store" and each.detail.buffer in second.buffers("load"):
                    self.boundaries.setdefault(each.origin, str(refused))
            raise


def _elements_read(node: fx.Node) -> int:
    """By all readers together. If it is more than there are, inlining would repeat work."""
    total, pending = 0, [node]
    while pending:
        read = pending.pop()
        for user in read.users:
            if is_strided_view(user):
                pending.append(user)
            elif not is_number(user):  # Each of its results may get a kernel.
                results = sum(maker_of(each) is user for each in user.users)
                total += elements_of(read.meta["val"]) * max(results, 1)
    return total


class GraphScheduler(Scheduler):
    """The steps of an ATen graph."""

    _last_number = 0

    def __init__(self, graph: fx.Graph, translation: Translation, names: Names) -> None:
        super().__init__(names)
        self.graph, self.translation = graph, translation
        for node in graph.nodes:
            self._visit(node)
        self.steps = self._without_unread_stores()

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]

    @property
    def is_one_kernel(self) -> bool:
        """Then there is no temporary, and nothing for ATen to do, not even a view."""
        *steps, output = self.steps
        has_views = isinstance(output, ExternCall) and any(map(is_strided_view, output.inputs))
        return len(steps) == 1 and isinstance(steps[0], Kernel) and not has_views

    def buffer_of(self, node: fx.Node) -> Buffer | None:
        """The buffer that a node is, or is a view of."""
        value = self.translation.values.get(base_of(node))
        return None if value is None else self.realized.get(value)

    def reads(self, step: SchedulerNode) -> list[Buffer]:
        if isinstance(step, Kernel):
            return step.buffers("load")
        return [buffer for node in step.inputs if (buffer := self.buffer_of(node))]

    def writes(self, step: SchedulerNode) -> list[Buffer]:
        if isinstance(step, Kernel):
            return step.buffers("store")
        buffer = None if step.check else self.buffer_of(step.node)
        return [buffer] if buffer else []

    def _visit(self, node: fx.Node) -> None:
        if is_strided_view(node) or is_number(node):
            if "on_data" in node.meta:
                self._read_number(node)
            return  # The others take no step: each is spelled out where it is used.
        if maker_of(node) not in self.translation.decomposed:
            self._call(node)
            return
        if check := self.translation.checks.get(node):
            checked = node.args[check.argument]
            self._append(ExternCall(node, [checked] if isinstance(checked, fx.Node) else [], check))
        if node in self.translation.values and self._deserves_memory(node):
            self._realize(self.translation.values[node], maker_of(node))

    def _deserves_memory(self, node: fx.Node) -> bool:
        value, readers = self.translation.values[node], set(readers_of(node))
        if any(reader not in self.translation.decomposed for reader in readers):
            return True
        if not may_inline():
            return bool(readers)
        work = inlined_work(value, self.realized)
        is_long = len(work.ops) > MAX_INLINED or len(work.nodes) > 2 * MAX_INLINED
        if is_long or not FOLDS.keys().isdisjoint(work.ops):
            return bool(readers)
        if _elements_read(node) > elements_of(node.meta["val"]) and not work.is_cheap:
            return True
        # Until there is a step or a concatenation, there is no temporary to keep alive.
        return (bool(self._slots) or work.has_pieces) and self._holds_too_much(node, work)

    def _holds_too_much(self, node: fx.Node, work: InlinedWork) -> bool:
        if self._lifetimes is None or self._lifetimes.may_stay_lazy(node, work):
            return False
        self.boundaries[maker_of(node)] = "computing it later would keep its operands in memory"
        return True

    @functools.cached_property
    def _lifetimes(self) -> Any:
        cls = LIFETIMES.find("bounded")
        return cls and cls(self.graph, self.translation)

    def _read_number(self, node: fx.Node) -> None:
        """A later kernel may need the number, and so must not join one that runs before it."""
        self._call(node)
        self._hosts.update(range(self._last_number, len(self._slots)))
        self._last_number = len(self._slots)

    def _call(self, node: fx.Node) -> None:
        if node.target is torch.ops.aten.copy.default:  # It needs only the layout of `self`.
            self._append(ExternCall(node, [cast(fx.Node, node.args[1])]))
        elif node.op in ("call_function", "output"):
            self._append(ExternCall(node, node.all_input_nodes))
        value = self.translation.values.get(node)
        if isinstance(value, TensorBox):
            self._ready[self._new_buffer(value, node.meta["val"].device)] = len(self._slots) - 1

    def _append(self, call: ExternCall) -> None:
        for base in map(base_of, call.inputs):
            if base in self.translation.values:
                self._realize(self.translation.values[base], maker_of(base))
        if _is_call(call):
            self._last_call = len(self._slots)
        self._slots.append(call)

    def _without_unread_stores(self) -> list[SchedulerNode]:
        """Most buffers were only the way from one kernel to another that it has merged with."""
        steps: list[SchedulerNode] = []
        read: set[Buffer] = set()
        for step in reversed(self._slots):
            if step is None or (not _is_call(step) and read.isdisjoint(self.writes(step))):
                continue
            if isinstance(step, Kernel) and not read.issuperset(self.writes(step)):
                step = step.keeping_stores(read.__contains__).coalesced()
            read.update(self.reads(step))
            steps.append(step)
        return steps[::-1]
