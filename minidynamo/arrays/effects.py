"""What NumPy calls mean for the rest of a trace: failures, overlapping inputs, and idle loops."""

from typing import Any

import numpy

from minidynamo.arrays.error_modes import arithmetic_may_raise
from minidynamo.cpython.instructions import JUMPS
from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply
from minidynamo.settings import config
from minidynamo.tensors import Effects, Storage
from minidynamo.tracer import effects
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Unsupported
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Computed, Constant, Tensor


class ArrayEffects:
    """There is one for a graph, from its first NumPy call."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.starts: dict[Storage, int] = {}
        """For each tensor that was made from an array, at which byte of its memory it begins."""
        self.apart: set[frozenset[Computed]] = set()
        """The pairs of inputs that are guarded not to overlap."""
        self.raised_at_entry: bool | None = None
        """Whether floating-point errors were exceptions, once that has been guarded."""
        self.scalar_ops, self.counted_since = 0, trace.last_progress

    @staticmethod
    def of(trace: Trace) -> "ArrayEffects":
        graph = trace.graph
        while graph.parent:
            graph = graph.parent
        return graph.after_each_op.setdefault(ArrayEffects, ArrayEffects(trace))

    def note_call(self, function: Any, does: Effects) -> None:
        trace = self.trace
        if does.may_raise or (trace.custom_ops and self.floating_point_may_raise()):
            effects.note_possible_failure(trace, function, is_custom=False)
        effects.note_writes(trace, does)
        if does.may_raise or (trace.graph.written_inputs and self.floating_point_may_raise()):
            effects.prepare_for_failure(trace, function)
        self()

    def floating_point_may_raise(self) -> bool:
        """The guard sees the modes at the call. Traced code may have changed some since."""
        if self.raised_at_entry is None:
            with self.trace.torch_state.as_at_entry():
                self.raised_at_entry = self.trace.torch_state.guarded(arithmetic_may_raise)
        return self.raised_at_entry or arithmetic_may_raise()

    def __call__(self) -> None:
        """Kernels take two inputs for two pieces of memory. If one is written, they must be.

        A graph of tensors alone needs no guard for that: its compiled form checks on each call.
        """
        for written in self.trace.graph.written_inputs.values():
            for other in self.trace.objects.values():
                if isinstance(other, Computed) and other is not written:
                    if isinstance(other, Tensor) or not other.fake.is_scalar:
                        self.keep_apart(written, other)

    def keep_apart(self, written: Computed, other: Computed) -> None:
        if frozenset((written, other)) in self.apart:
            return
        assert written.source and other.source
        overlap = may_overlap(written.real, other.real)
        check = is_exactly(Apply(may_overlap, written.source, other.source), overlap)
        guard = self.trace.guard(check)
        if overlap:
            self.trace.break_guards.append(guard)
            reason = f"{written.source.name} is written, and may overlap {other.source.name}"
            raise Unsupported(Break.OVERLAP, reason)
        self.apart.add(frozenset((written, other)))

    def note_scalar_op(self) -> None:
        """A graph of scalars is no faster than the loop, so do not unroll a long one."""
        trace = self.trace
        if self.counted_since != trace.last_progress:
            self.scalar_ops, self.counted_since = 0, trace.last_progress
        self.scalar_ops += 1
        if self.scalar_ops <= config.max_loop_turns // 10 or trace.options.fullgraph:
            return
        reason = "a loop over NumPy scalars has more ops than config.max_loop_turns / 10"
        for frame in reversed(trace.frames):
            is_polyfill = isinstance(frame.globals_of, Constant)
            if not is_polyfill and is_in_a_loop(frame):
                is_root = frame is trace.frames[0]
                raise LeaveUncompiled(reason) if is_root else Unsupported(Break.LIMIT, reason)
        raise Unsupported(Break.LIMIT, reason)  # The loop is a builtin's, such as that of `map`.


def is_in_a_loop(frame: Frame) -> bool:
    """Whether a jump still to come leads back to where the frame has looped before."""
    jumps = (x.argument for x in frame.program.instructions[frame.current :] if x.name in JUMPS)
    return any(each.target <= frame.current and frame.turns[each.target] for each in jumps)


def may_overlap(first: Any, second: Any) -> bool:
    if type(first) is numpy.ndarray and type(second) is numpy.ndarray:
        return numpy.may_share_memory(first, second)
    (start, end), (other_start, other_end) = bounds_of(first), bounds_of(second)
    return start < other_end and other_start < end


def bounds_of(real: Any) -> tuple[int, int]:
    if isinstance(real, numpy.ndarray):
        return numpy.lib.array_utils.byte_bounds(real)
    storage = real.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
