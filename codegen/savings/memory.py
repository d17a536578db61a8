"""Decide where each result is written (Inductor: `reinplace.py`, and buffer reuse).

The graph is functional: every op has a fresh result, and a write to an input is a `copy_` at the
end. A result may instead *move into* memory whose old contents are no longer needed:

- into the input that it was going to be copied to, which removes the `copy_`;
- into a temporary that is read for the last time by the very step that makes it.

The second is faster than even a reused buffer, because the memory is in the cache already.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import fx

from minidynamo.codegen.decompositions import RULES
from minidynamo.codegen.loops import Access, Buffer, Kernel, Statement
from minidynamo.codegen.savings.aten_calls import ELEMENTWISE, IN_PLACE, PRODUCTS
from minidynamo.codegen.scheduler import ExternCall, GraphScheduler, SchedulerNode
from minidynamo.codegen.sizes import contiguous_strides, hint
from minidynamo.codegen.values import TensorBox, View
from minidynamo.lowering.graphs import effects_at, is_view, maker_of
from minidynamo.tensors.operators import aten, overloads

_FRESH = PRODUCTS | frozenset(
    overloads(
        "convolution.default convolution_backward.default embedding.default "
        "_native_batch_norm_legit_functional.default native_batch_norm_backward.default "
        "max_pool2d_with_indices.default max_pool2d_with_indices_backward.default "
        "avg_pool2d.default avg_pool2d_backward.default index_select.default gather.default"
    )
)
"""Besides the ops that have a decomposition, those known to return memory that nobody shares."""

_LONGEST_CHAIN = 100
"""Of updates in place, so that following one back cannot exhaust the stack."""


def _in_place(kernel: Kernel) -> Kernel:
    """A kernel that reads what it overwrites under the new name, so that it takes no aliases."""
    renamed = {new.home: new for new in kernel.buffers("store") if new.home}

    def rename(statement: Statement) -> Statement:
        access = statement.detail
        if not isinstance(access, Access) or access.buffer not in renamed:
            return statement
        return replace(statement, detail=Access(renamed[access.buffer], access.index))

    return kernel.copy_into(kernel.blank(), rewrite=rename) if renamed else kernel


class MemoryPlanner:
    def __init__(self, scheduler: GraphScheduler) -> None:
        self.scheduler = scheduler
        self._nodes = {
            buffer: value.node
            for value, buffer in scheduler.realized.items()
            if isinstance(value, TensorBox) and value.node is not None
        }
        self._writers: dict[Buffer, list[int]] = defaultdict(list)
        self._readers: dict[Any, list[int]] = defaultdict(list)
        self._last_that_may_raise = -1
        for place, step in enumerate(scheduler.steps):
            self._record(place, step)

    def choose_homes(self) -> list[SchedulerNode]:
        """Returns the steps as they are then."""
        steps = self.scheduler.steps
        removed = {place for place in range(len(steps)) if self._write_directly(place)}
        for place, step in enumerate(steps):
            for buffer in self.scheduler.writes(step):
                self._move_into_temporary(buffer, place)
        kept = [step for place, step in enumerate(steps) if place not in removed]
        return [_in_place(step) if isinstance(step, Kernel) else step for step in kept]

    def _storage(self, buffer: Buffer) -> object:
        return _owner(self._nodes[buffer]) if buffer in self._nodes else buffer

    def _record(self, place: int, step: SchedulerNode) -> None:
        for buffer in self.scheduler.writes(step):
            self._writers[buffer].append(place)
        if isinstance(step, Kernel):
            storages = {self._storage(buffer) for buffer in step.buffers("load")}
        else:
            storages = set(map(_owner, step.inputs))
            is_final_write = step.node.target is aten.copy_.default
            if step.check or (effects_at(step.node).may_raise and not is_final_write):
                self._last_that_may_raise = place
        for storage in storages:
            self._readers[storage].append(place)

    def _write_directly(self, place: int) -> bool:
        """Whether the step is a `copy_` to an input, whose value can be computed right there."""
        step, values = self.scheduler.steps[place], self.scheduler.translation.values
        if not isinstance(step, ExternCall) or step.node.target is not aten.copy_.default:
            return False
        destination: Any = step.node.args[0]
        source: Any = step.node.args[1]
        if destination.op != "placeholder" or not isinstance(source, fx.Node) or step.node.users:
            return False
        home, buffer = self.scheduler.buffer_of(destination), self.scheduler.buffer_of(source)
        if home is None or buffer is None:
            return False
        if not _covers(values[source], buffer) or not _same_layout(values[source], home):
            return False
        end = len(self.scheduler.steps) - 1
        readers = [each for each in self._readers[self._storage(home)] if each not in (place, end)]
        is_returned = end in self._readers[self._storage(buffer)]
        return not is_returned and self._move_into_input(buffer, home, max(readers, default=-1))

    def _move_into_input(self, buffer: Buffer, home: Buffer, last_read: int) -> bool:
        """`last_read` is the last step that needs the old contents of the input."""
        if buffer.home or not self._is_own(buffer) or len(self._writers[buffer]) > 1:
            return False
        (place,) = self._writers[buffer]
        if place <= self._last_that_may_raise or place < last_read:
            return False
        if not self._can_overwrite(place, home, buffer):
            return False
        buffer.home, buffer.updates_input = home, True
        # In `x.mul_(2).add_(1)` the product can be in `x` too, if ATen runs both.
        step = self.scheduler.steps[place]
        for old in self.scheduler.reads(step) if isinstance(step, ExternCall) else ():
            if (
                _same_layout(old, home)
                and self._readers[self._storage(old)][-1] == place
                and self._can_overwrite(place, old, buffer)
                and place - last_read < _LONGEST_CHAIN
                and self._move_into_input(old, home, last_read)
            ):
                break
        return True

    def _move_into_temporary(self, buffer: Buffer, place: int) -> None:
        if buffer.home or len(self._writers[buffer]) > 1:
            return
        step = self.scheduler.steps[place]
        taken = {result.home for result in self.scheduler.writes(step)}
        for old in self.scheduler.reads(step):
            if (
                self._is_own(old)
                and not old.updates_input
                and old not in taken
                and self._readers[self._storage(old)][-1:] == [place]
                and (old.dtype, old.device) == (buffer.dtype, buffer.device)
                and math.prod(old.shape) == math.prod(buffer.shape)
                and self._can_overwrite(place, old, buffer)
            ):
                buffer.home = old
                return

    def _is_own(self, buffer: Buffer) -> bool:
        """Whether a buffer is dense memory that this graph allocated."""
        node = self._nodes.get(buffer)
        op = node and maker_of(node).target
        made_by_us = op is None or op in RULES or op in _FRESH
        return made_by_us and bool(self._writers[buffer]) and _is_dense(buffer)

    def _can_overwrite(self, place: int, old: Buffer, new: Buffer) -> bool:
        """Whether a step reads each element of `old` only where it then writes that of `new`."""
        step, storage = self.scheduler.steps[place], self._storage(old)
        if isinstance(step, Kernel):
            stores = [each.index for each in step.accesses("store") if each.buffer is new]
            return all(
                each.buffer is old
                and [each.index] == stores
                and len(each.index.axes) == len(step.sizes)
                for each in step.accesses("load")
                if self._storage(each.buffer) is storage
            )
        node, values = step.node, self.scheduler.translation.values
        if node.target not in ELEMENTWISE | {aten.copy.default} and not (
            node.target in IN_PLACE and self.scheduler.buffer_of(step.inputs[0]) is old
        ):
            return False
        # Giving `old` another shape must not change it as an argument of this very call. A method
        # does that before its other arguments are evaluated, and `out=` after them.
        is_read_later = any(_owner(x) is storage for x in node.args[1:] if isinstance(x, fx.Node))
        if node.target not in ELEMENTWISE and is_read_later and not _same_layout(old, new):
            return False
        return all(
            self.scheduler.buffer_of(each) is old
            and _covers(values[each], old)
            and _same_layout(values[each], new)
            for each in step.inputs
            if each in values and _owner(each) is storage
        )


def _owner(node: fx.Node) -> fx.Node:
    """Unlike `owner_of`, it sees through views that are results, and what `copy_` returns."""
    while is_view(node) or node.target is aten.copy_.default:
        node = node.all_input_nodes[0]
    return node


def _is_dense(layout: Any) -> bool:
    """Whether the elements fill a stretch of memory, with no gap and no overlap."""
    dims = [dim for dim, size in enumerate(layout.shape) if size != 1]
    dims.sort(key=lambda dim: -hint(layout.strides[dim]))
    strides = tuple(layout.strides[dim] for dim in dims)
    return strides == contiguous_strides([layout.shape[dim] for dim in dims])


def _covers(value: Any, buffer: Buffer) -> bool:
    """Whether a buffer, or a view of it, holds each of its elements once."""
    starts_alike = not isinstance(value, View) or value.offset == 0
    return starts_alike and _is_dense(value) and math.prod(value.shape) == math.prod(buffer.shape)


def _same_layout(left: Any, right: Any) -> bool:
    return (left.shape, left.strides, left.dtype) == (right.shape, right.strides, right.dtype)
