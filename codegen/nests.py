"""Turn one lazy value into loops that fill its buffer (Inductor: `realize` and `inner_fn`).

Start with one loop for each dim of the result, and ask the value for its element at those
counters. It asks its inputs in turn, down to the values that are in memory. Indices stay linear
in the counters, so that every load is a strided view. Where one would not, we change the loops
and start again:

- a reshape has merged dims that an input keeps apart: *split* the loop into two nested ones;
- a loop crosses from one piece of a concatenation into the next: *cut* it into two in a row;
- nothing helps: *realize* the input, since memory can be read at any linear index.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from minidynamo.codegen import values
from minidynamo.codegen.loops import Access, Buffer, Kernel, Statement
from minidynamo.codegen.ops import HALVES, OPS
from minidynamo.codegen.sizes import Index, Shape, Size, Symbolic, divide, dot, hint, is_at_least
from minidynamo.codegen.translation import op_of
from minidynamo.codegen.values import Value

MAX_NESTS = 16
"""How many pieces the loops of one value may be cut into."""

Place = tuple[Index, ...]


@dataclass
class _Split(Exception):
    axis: int
    inner: Size


@dataclass
class _Cut(Exception):
    axis: int
    at: Size


@dataclass
class _Realize(Exception):
    value: Value
    origin: fx.Node | None
    reason: str = ""


@dataclass(frozen=True)
class LoopDomain:
    """Loops, and the part of a tensor that they cover: an index along each of its dims."""

    sizes: Shape
    reduced: frozenset[int]
    place: Place

    def replacing(self, axis: int, sizes: Sequence[Size], counter: Index) -> LoopDomain:
        """Put loops of `sizes` in the place of one, whose counter they then express."""
        shift = len(sizes) - 1
        counters = {old: Index.along(old + shift * (old > axis)) for old in range(len(self.sizes))}
        counters[axis] = counter
        return LoopDomain(
            (*self.sizes[:axis], *sizes, *self.sizes[axis + 1 :]),
            frozenset().union(*(counters[old].axes for old in self.reduced)),
            tuple(index.substitute(counters) for index in self.place),
        )

    def without_single_turns(self) -> LoopDomain:
        if 1 not in self.sizes:
            return self
        return self.replacing(self.sizes.index(1), [], Index()).without_single_turns()

    def split(self, axis: int, inner: Size) -> LoopDomain:
        counter = Index.along(axis) * inner + Index.along(axis + 1)
        return self.replacing(axis, [self.sizes[axis] // inner, inner], counter)

    def cut(self, axis: int, at: Size) -> list[LoopDomain]:
        return [
            self.replacing(axis, [at], Index.along(axis)),
            self.replacing(axis, [self.sizes[axis] - at], Index.along(axis) + Index(at)),
        ]


def build_nests(
    value: Value,
    buffer: Buffer,
    origin: fx.Node | None,
    realized: Mapping[Value, Buffer],
    realize: Callable[[Value, fx.Node | None, str], object],
) -> list[Kernel]:
    """The kernels that together store `value` in `buffer`."""
    if 0 in value.shape:
        return [_empty_nest(buffer, origin)]
    pending, kernels = _first_regions(value), list[Kernel]()
    while pending:
        region = pending.pop(0).without_single_turns()
        builder = _Builder(Kernel(region.sizes, region.reduced, buffer.device), realized, value)
        builder.may_cut = len(pending) + len(kernels) < MAX_NESTS
        try:
            builder.store(buffer, region.place, origin)
            kernels.append(_in_memory_order(builder.kernel).coalesced())
        except _Split as split:
            pending.insert(0, region.split(split.axis, split.inner))
        except _Cut as cut:
            pending[:0] = region.cut(cut.axis, cut.at)
        except _Realize as needed:
            realize(needed.value, needed.origin, needed.reason)
            pending.insert(0, region)
    return kernels


def _empty_nest(buffer: Buffer, origin: fx.Node | None) -> Kernel:
    """It reads nothing: an empty tensor's strides are arbitrary, and a load could be hoisted."""
    zero = values.number(0, buffer.dtype)
    builder = _Builder(Kernel((0,), frozenset(), buffer.device), {}, zero)
    kernel, access = builder.kernel, Access(buffer, Index.along(0))
    kernel.add(
        Statement("store", buffer.dtype, (builder.element(zero, (), origin),), access, origin)
    )
    if origin is not None:
        kernel.origins.add(origin)
    return kernel


def _first_regions(value: Value) -> list[LoopDomain]:
    place = tuple(map(Index.along, range(len(value.shape))))
    if isinstance(value, values.Reduction):
        return [LoopDomain(value.inputs[0].shape, frozenset(value.dims), place)]
    whole = LoopDomain(value.shape, frozenset(), place)
    if not isinstance(value, values.Concat):
        return [whole]
    return [
        whole.replacing(value.dim, [piece.shape[value.dim]], Index.along(value.dim) + Index(start))
        for piece, start in zip(value.inputs, _starts(value), strict=True)
    ]


def _starts(concat: values.Concat) -> list[Size]:
    lengths = [piece.shape[concat.dim] for piece in concat.inputs]
    return [sum(lengths[:count]) for count in range(len(lengths))]


def _in_memory_order(kernel: Kernel) -> Kernel:
    """Reorder the loops so that the innermost takes the smallest steps through memory."""
    accesses = kernel.accesses("store") + kernel.accesses("load")
    leader = max(accesses, key=lambda access: kernel.elements(access.index.axes)).index
    order = sorted(range(len(kernel.sizes)), key=lambda axis: -abs(hint(leader.step(axis))))
    return kernel if order == sorted(order) else kernel.reordered(order)


def is_cheap(value: Value, realized: Mapping[Value, Buffer]) -> bool:
    """Whether computing a value again costs about as much as loading it."""
    ops, loads = inlined_work(value, realized)
    if any(op in OPS and OPS[op].is_costly for op in ops):
        return False
    return len(ops) <= {0: 6, 1: 1}.get(loads, 0)


def inlined_work(value: Value, realized: Mapping[Value, Buffer]) -> tuple[list[str], int]:
    """The ops and the number of loads that a loop takes on by reading `value`."""
    ops, loads, seen, pending = [], 0, {value}, [value]
    while pending:
        current = pending.pop()
        if current in realized:
            loads += 1
            continue
        if isinstance(current, values.Pointwise | values.Reduction):
            ops.append(current.op)
        pending += [operand for operand in dict.fromkeys(current.inputs) if operand not in seen]
        seen.update(current.inputs)
    return ops, loads


class _Builder:
    def __init__(self, kernel: Kernel, realized: Mapping[Value, Buffer], root: Value) -> None:
        self.kernel, self.realized, self.root = kernel, realized, root
        self.may_cut = True
        self._known: dict[tuple[Value, Place], int] = {}

    def store(self, buffer: Buffer, place: Place, origin: fx.Node | None) -> None:
        root = self.root
        if isinstance(root, values.Reduction):
            operand = self.element(root.inputs[0], place, origin)
            result = self.kernel.add(Statement(root.op, root.dtype, (operand,), None, origin))
            place = tuple(Index() if dim in root.dims else at for dim, at in enumerate(place))
        else:
            result = self._compute(root, place, origin)
        access = Access(buffer, dot(place, buffer.strides))
        self.kernel.add(Statement("store", root.dtype, (result,), access, origin))
        if origin is not None:
            self.kernel.origins.add(origin)

    def element(self, value: Value, place: Place, origin: fx.Node | None) -> int:
        """The statement that gives `value` at `place`, which is broadcast to fit it."""
        place = (Index(),) * (len(value.shape) - len(place)) + place
        place = place[len(place) - len(value.shape) :]
        place = tuple(Index() if n == 1 else at for n, at in zip(value.shape, place, strict=True))
        if (value, place) not in self._known:
            if value in self.realized:
                number = self._load(value, dot(place, self.realized[value].strides), origin)
            else:
                self._refuse_repeated_work(value, place, origin)
                number = self._compute(value, place, origin)
            self._known[value, place] = number
        return self._known[value, place]

    def _load(self, value: Value, index: Index, origin: fx.Node | None) -> int:
        access = Access(self.realized[value], index)
        return self.kernel.add(Statement("load", value.dtype, (), access, origin))

    def _refuse_repeated_work(self, value: Value, place: Place, origin: fx.Node | None) -> None:
        """Work that is broadcast along an outer loop would be done again on each of its turns."""
        if isinstance(value, values.Pointwise) or (
            isinstance(value, values.TensorBox) and value.node
        ):
            axes = frozenset().union(*(index.axes for index in place))
            if axes != frozenset(range(len(axes))) and not is_cheap(value, self.realized):
                raise _Realize(value, origin, "it is broadcast, so fusing would repeat its work")

    def _compute(self, value: Value, place: Place, origin: fx.Node | None) -> int:
        def add(op: str, operands: tuple[int, ...] = (), detail: object = None) -> int:
            return self.kernel.add(Statement(op, value.dtype, operands, detail, origin))

        match value:
            case values.Number(value=Symbolic() as symbolic):
                return add("argument", detail=symbolic)
            case values.Number(dtype=dtype) if dtype in HALVES:
                return add(
                    "cast", (self._compute(replace(value, dtype=torch.float32), (), origin),)
                )
            case values.Number(value=constant):
                return add("constant", detail=constant)
            case values.Position(strides=strides):
                return add("position", detail=dot(place, strides))
            case values.Pointwise(op=op, inputs=inputs):
                return add(op, tuple([self.element(each, place, origin) for each in inputs]))
            case values.Reindexed(inputs=(base,), source=source):
                return self.element(base, tuple(source(place)), origin)
            case values.TensorBox(inputs=(result,), node=node):
                if node is not None:
                    origin = op_of(node)
                    self.kernel.origins.add(op_of(node))
                return self.element(result, place, origin)
            case values.View(inputs=(values.TensorBox() as base,)):
                index = dot(place, value.strides) + Index(value.offset)
                if base in self.realized:
                    return self._load(base, index, origin)
                return self.element(base, self._unravel(index, base, origin), origin)
            case values.Concat():
                return self._piece(value, place, origin)
        assert isinstance(value, values.Reduction), value
        raise _Realize(value, origin)

    def _unravel(self, index: Index, base: values.TensorBox, origin: fx.Node | None) -> Place:
        """The index along each dim of the element that would lie at `index` in memory.

        Hints guide the guess. It is proved right by finding each index within its dim.
        """
        refusal = _Realize(base, origin, "it is read through a view that loops cannot follow")
        dims = [dim for dim, size in enumerate(base.shape) if size != 1]
        dims.sort(key=lambda dim: -hint(base.strides[dim]))
        place = [Index()] * len(base.shape)
        if 0 in base.shape:
            raise refusal
        for axis, step in index.terms:
            dim = next((dim for dim in dims if hint(base.strides[dim]) <= abs(hint(step))), -1)
            along = divide(step, base.strides[dim]) if dim >= 0 else None
            if along is None:
                raise refusal
            size = self.kernel.sizes[axis]
            if abs(hint(along)) * (hint(size) - 1) >= hint(base.shape[dim]):
                inner = divide(base.shape[dim], along if hint(along) > 0 else -along)
                if inner is None or hint(inner) < 2 or divide(size, inner) is None:
                    raise refusal
                raise _Split(axis, inner)
            place[dim] += Index.along(axis) * along
        rest = index.offset
        for dim in dims:
            start = divide(rest, base.strides[dim])
            start = hint(rest) // max(hint(base.strides[dim]), 1) if start is None else start
            place[dim] += Index(start)
            rest -= start * base.strides[dim]
        if rest != 0 or not all(self._within(place[dim], 0, base.shape[dim]) for dim in dims):
            raise refusal
        return tuple(place)

    def _within(self, index: Index, start: Size, end: Size) -> bool:
        extremes = index.extremes(self.kernel.sizes)
        if extremes is None:
            return False
        return is_at_least(extremes[0], start) and is_at_least(end - 1, extremes[1])

    def _piece(self, concat: values.Concat, place: Place, origin: fx.Node | None) -> int:
        dim, index, starts = concat.dim, place[concat.dim], _starts(concat)
        for piece, start in zip(concat.inputs, starts, strict=True):
            if self._within(index, start, start + piece.shape[dim]):
                inside = (*place[:dim], index + Index(-start), *place[dim + 1 :])
                return self.element(piece, inside, origin)
        match index.terms:
            case ((axis, 1),) if self.may_cut and axis not in self.kernel.reduced:
                size = self.kernel.sizes[axis]
                # No piece has a negative length, so a loop that runs to the end passes each start.
                is_to_the_end = index.offset in starts and index.offset + size == concat.shape[dim]
                later = starts[starts.index(index.offset) + 1 :] if is_to_the_end else starts[1:]
                for at in (start - index.offset for start in later):
                    is_inside = is_to_the_end or (is_at_least(at, 0) and is_at_least(size, at))
                    if 0 < hint(at) < hint(size) and is_inside:
                        raise _Cut(axis, at)
        raise _Realize(concat, origin, "the loops cannot be cut where its pieces meet")
