"""Choose which values of a group get memory, and make its kernels."""

import math
import operator
from collections import Counter
from collections.abc import Iterable

import torch

from minidynamo.arrays.fake_array import PrivateStorage
from minidynamo.arrays.kernels.groups import FusionGroup, Write, count_of, parts_of
from minidynamo.arrays.kernels.layouts import example_of, is_array, steps_of
from minidynamo.codegen import values
from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.nests import build_nests, inlined_work, may_inline
from minidynamo.codegen.ops import FOLDS, OPS
from minidynamo.codegen.scheduler import MAX_INLINED, Scheduler
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.source import Names
from minidynamo.codegen.values import TensorBox, Value

CPU = torch.device("cpu")

SHORT = 16
"""An innermost loop of up to this many turns is moved outward."""

_QUIET = {"where", "maximum", "minimum", "max", "min", "abs", "neg", "copysign"}
"""Besides comparisons, the primitives on floats that never give NumPy cause to warn."""


def _may_warn(result: TensorBox) -> bool:
    for part in parts_of(result):
        if isinstance(part, values.Pointwise | values.Reduction) and part.op not in _QUIET:
            given = part.inputs[-1].dtype
            is_widening = part.op == "cast" and part.dtype == torch.float64
            if given.is_floating_point and part.dtype != torch.bool and not is_widening:
                return True
    return False


def _always_evaluated(value: Value) -> tuple[Value, ...]:
    """The operands that a C compiler cannot skip. What it skips sets no floating-point flag."""
    op, operands = getattr(value, "op", None), value.inputs
    is_settled = any(isinstance(x, values.Number) and x.value in (0, 1) for x in operands)
    if op in ("and", "or", "pow") and is_settled:
        return ()
    return operands[:1] if op == "where" else operands


def _elements_read(results: Iterable[TensorBox]) -> Counter[Value]:
    """Of each value, by all calls together. If it is more than there are, inlining repeats work."""
    counts = Counter[Value]()
    for result in results:
        parts = [each for each in parts_of(result) if not isinstance(each, TensorBox)]
        for part in (result, *parts):
            is_whole = isinstance(part, values.Reduction | values.Concat)
            for operand in set(part.inputs):
                counts[operand] += count_of(operand if is_whole else part)
        for view in (each for each in parts if isinstance(each, values.View)):
            counts[view.inputs[0]] += max(counts[view] - count_of(view), 0)  # It is broadcast.
    return counts


class GroupScheduler(Scheduler):
    def __init__(self, group: FusionGroup, names: Names, language: str) -> None:
        super().__init__(names)
        self.group = group
        self.outputs = group.outputs()
        self.may_warn = any(map(_may_warn, group.results.values()))
        self.direct: dict[Buffer, Write] = {}
        """The results that are computed right where the user wants them written."""
        for value in group.inputs.values():
            self._ready[self._new_buffer(value, CPU)] = -1
        self._reads = _elements_read(group.results.values())
        kept = self._kept(language)
        self._direct: dict[Value, Write] = {
            write.value: write for write in group.writes if self._is_direct(write)
        }
        for node, value in group.results.items():
            if value in kept or self._deserves_memory(value):
                self._realize(value, node)
        self.kernels = self._needed_for({self.realized[value] for value in kept})
        self.copies = {
            write: self._copy(write) for write in group.writes if write.value not in self._direct
        }
        """For each other write, the kernel that carries it out."""

    def _kept(self, language: str) -> set[Value]:
        """What the caller gets, and what NumPy may warn about although not all of it is used."""
        kept: set[Value] = {*self.outputs.values(), *(each.value for each in self.group.writes)}
        computed = set(kept)
        evaluated = _always_evaluated if language == "c" else operator.attrgetter("inputs")
        for result in reversed(self.group.results.values()):
            if result not in computed and _may_warn(result):
                kept.add(result)
            if result in computed or result in kept:
                parts = list(parts_of(result, evaluated))
                views = [p for p in parts if isinstance(p, values.View) and not _covers(p)]
                computed |= set(parts) - {view.inputs[0] for view in views}
        return kept

    def _deserves_memory(self, value: TensorBox) -> bool:
        work = inlined_work(value, self.realized)
        is_long = len(work.ops) + len(work.nodes) > 2 * MAX_INLINED
        if not may_inline() or is_long or not FOLDS.keys().isdisjoint(work.ops):
            return True
        # `a[:, None] - b` is quicker to compute again than to fetch.
        is_outer = len(work.ops) <= 2 and 4 * sum(map(count_of, work.loads)) <= count_of(value)
        is_cheap = is_outer and not any(op in OPS and OPS[op].is_costly for op in work.ops)
        return self._reads[value] > count_of(value) and bool(work.ops) and not is_cheap

    def _is_direct(self, write: Write) -> bool:
        """Whether the group's calls could still run instead, after this write."""
        storage = write.layout.storage
        others = [each.layout for each in self.group.writes if each is not write]
        others += [example_of(node) for node, _ in self.group.inputs if is_array(node)]
        is_alone = not any(other.storage is storage for other in others)
        # After a mere warning they write the same elements again. An error must find the old ones.
        assert write.value.node is not None
        is_sure = not self.may_warn or write.value.node.meta.get("at_most_warns", False)
        return is_alone and (isinstance(storage, PrivateStorage) or is_sure)

    def _new_buffer(self, value: Value, device: torch.device) -> Buffer:
        buffer = super()._new_buffer(value, device)
        if isinstance(value, TensorBox) and not value.inputs and not value.shape:
            buffer.name = self.names.fresh(f"{buffer.name}_")  # A number, as an array.
        elif isinstance(value, TensorBox) and value.inputs and value in self._direct:
            buffer.strides = steps_of(self._direct[value].layout)
            self.direct[buffer] = self._direct[value]
        return buffer

    def _needed_for(self, wanted: set[Buffer]) -> list[Kernel]:
        kernels = []
        for step in reversed(self._slots):
            if isinstance(step, Kernel):
                kernel = step.keeping_stores(wanted.__contains__)
                wanted.update(kernel.buffers("load"))
                kernels += [_with_long_rows(kernel.coalesced())] if kernel.body else []
        return kernels[::-1]

    def _copy(self, write: Write) -> Kernel:
        value, steps = write.value, steps_of(write.layout)
        target = Buffer(self.names.fresh("target"), value.shape, steps, value.dtype, CPU)
        copy = TensorBox(value.shape, value.dtype, (value,), steps, value.node)
        (kernel,) = build_nests(copy, target, value.node, self.realized, self._realize)
        return _with_long_rows(kernel)


def _covers(view: values.View) -> bool:
    sizes = [size for size, step in zip(view.shape, view.strides, strict=True) if step]
    return math.prod(sizes) == count_of(view.inputs[0])


def _with_long_rows(kernel: Kernel) -> Kernel:
    """Arrays of points have rows of two or three, and NumPy starts its loop anew on each."""
    sizes = [hint(size) for size in kernel.sizes]
    long = [axis for axis, size in enumerate(sizes) if size > SHORT]
    if not long or sizes[-1] > SHORT:
        return kernel
    order = [axis for axis in range(len(sizes)) if axis != long[-1]] + long[-1:]
    reordered = kernel.reordered(order)
    return kernel if reordered.is_split and kernel.needs_second_pass else reordered.coalesced()
