"""Give a value memory, and put its kernels among the steps so far (Inductor: `Scheduler`).

Each new kernel tries to merge with the last step that it depends on, or with a later one that
touches the same data. Neither can form a cycle. Inductor searches among all pairs instead.

Which values deserve memory is for a subclass to say: `scheduler.py` for a graph of ATen ops, and
`arrays/schedule.py` for a region of NumPy calls.
"""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from minidynamo.codegen import values
from minidynamo.codegen.decompositions import Checked
from minidynamo.codegen.fusion import Refused, merge
from minidynamo.codegen.lifetimes import MOST_HELD
from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.nests import build_nests
from minidynamo.codegen.sizes import contiguous_strides
from minidynamo.codegen.source import Names
from minidynamo.codegen.translation import is_allocation, op_of
from minidynamo.codegen.values import Value

WINDOW = 24
"""How many steps back a kernel looks for others to merge with, so that compiling stays linear."""


@dataclass(eq=False)
class Call:
    """A node of the graph that runs as it is, or with `check` only the test that it is valid."""

    node: fx.Node
    inputs: list[fx.Node]
    check: Checked | None = None


SchedulerNode = Kernel | Call


class Placement:
    """The steps so far. A slot is empty once its kernel has merged into a later one."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.realized: dict[Value, Buffer] = {}
        self.boundaries: dict[fx.Node | None, str] = {}
        """For an op whose result passes from one kernel to another, the reason."""
        self._origins: dict[Buffer, fx.Node | None] = {}
        self._slots: list[SchedulerNode | None] = []
        self._ready: dict[Buffer, int] = {}
        """The slot of the last step that writes each buffer. An input has -1."""
        self._last_call = -1
        self._hosts: set[int] = set()
        """The slots into which a kernel has moved from beyond a call."""

    def reads(self, step: SchedulerNode) -> list[Buffer]:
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
                if slot < self._last_call:
                    self._hosts.add(slot)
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
        # Running before a call would hold the kernel's results in memory for longer.
        first = max(earliest, self._last_call + 1, len(self._slots) - WINDOW)
        for slot in reversed(range(first, len(self._slots))):
            step = self._slots[slot]
            if isinstance(step, Kernel) and large.intersection(step.buffers("load", "store")):
                partners.append(slot)
        # A producer may still take one such kernel, but not all the turns of a loop.
        producer = self._slots[earliest] if earliest >= 0 and earliest not in self._hosts else None
        if isinstance(producer, Kernel) and set(self.reads(kernel)) & set(
            producer.buffers("store")
        ):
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
            is_call = isinstance(step, Call) and not is_allocation(step.node)
            most_held = min(most_held, 1 if is_call else MOST_HELD)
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
            for buffer in set(first.buffers("store")) & set(second.buffers("load")):
                self.boundaries.setdefault(self._origins[buffer], str(refused))
            raise
