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
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from minidynamo.codegen.loops import Access, Buffer, Kernel, Statement
from minidynamo.codegen.ops import HALVES, OPS
from minidynamo.codegen.sizes import Index, Shape, Size, divide, dot, hint, is_at_least
from minidynamo.codegen.values import (
    Concat,
    Number,
    Pointwise,
    Position,
    Reduction,
    Reindexed,
    TensorBox,
    Value,
    View,
    number,
)
from minidynamo.lowering.graphs import maker_of
from minidynamo.settings import switches
from minidynamo.tensors.expressions import Expr

MAX_NESTS = 16
"""How many pieces the loops of one value may be cut into."""

Place = tuple[Index, ...]
Realized = Mapping[Value, Buffer]


@dataclass
class _OtherLoops(Exception):
    domains: list[LoopDomain]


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

    @staticmethod
    def covering(shape: Shape, reduced: Sequence[int] = ()) -> LoopDomain:
        return LoopDomain(shape, frozenset(reduced), tuple(map(Index.along, range(len(shape)))))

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
    realized: Realized,
    realize: Callable[[Value, fx.Node | None, str], object],
) -> list[Kernel]:
    """The kernels that together store `value` in `buffer`."""
    if 0 in value.shape:
        return [_empty_nest(buffer, origin)]
    pending, kernels = _first_domains(value), list[Kernel]()
    while pending:
        domain = pending.pop(0).without_single_turns()
        builder = _Builder(domain, buffer.device, realized, value)
        builder.may_cut = len(pending) + len(kernels) < MAX_NESTS
        place = value.result_at(domain.place) if isinstance(value, Reduction) else domain.place
        try:
            access = Access(buffer, dot(place, buffer.strides))
            builder.store(_Element(value, domain.place, origin), access)
            kernels.append(_in_memory_order(builder.kernel).coalesced())
        except _OtherLoops as other:
            pending[:0] = other.domains
        except _Realize as needed:
            realize(needed.value, needed.origin, needed.reason)
            pending.insert(0, domain)
    return kernels


def _empty_nest(buffer: Buffer, origin: fx.Node | None) -> Kernel:
    """It reads nothing: an empty tensor's strides are arbitrary, and a load could be hoisted."""
    zero = number(0, buffer.dtype)
    builder = _Builder(LoopDomain.covering((0,)), buffer.device, {}, zero)
    builder.store(_Element(zero, (), origin), Access(buffer, Index.along(0)))
    return builder.kernel


def _first_domains(value: Value) -> list[LoopDomain]:
    if isinstance(value, Reduction):
        return [LoopDomain.covering(value.inputs[0].shape, value.dims)]
    whole = LoopDomain.covering(value.shape)
    if not isinstance(value, Concat):
        return [whole]
    return [
        whole.replacing(value.dim, [piece.shape[value.dim]], Index.along(value.dim) + Index(start))
        for piece, start in zip(value.inputs, _starts(value), strict=True)
    ]


def _starts(concat: Concat) -> list[Size]:
    lengths = [piece.shape[concat.dim] for piece in concat.inputs]
    return [sum(lengths[:count]) for count in range(len(lengths))]


def _in_memory_order(kernel: Kernel) -> Kernel:
    """Reorder the loops so that the innermost takes the smallest steps through memory."""
    accesses = kernel.accesses("store") + kernel.accesses("load")
    leader = max(accesses, key=lambda access: kernel.elements(access.index.axes)).index
    order = sorted(range(len(kernel.sizes)), key=lambda axis: -abs(hint(leader.step(axis))))
    return kernel if order == sorted(order) else kernel.reordered(order)


def may_inline() -> bool:
    """Otherwise each op starts as a kernel of its own, and a policy hears of every fusion."""
    return switches().fusion and switches().fusion_policy is None


@dataclass
class InlinedWork:
    """What a loop takes on by reading a lazy value."""

    ops: list[str] = field(default_factory=list)
    loads: list[Value] = field(default_factory=list)
    nodes: list[fx.Node] = field(default_factory=list)
    """Those of the graph that are inlined, also if they only copy."""
    has_pieces: bool = False

    @property
    def is_cheap(self) -> bool:
        """Whether doing it again costs about as much as loading its result."""
        if any(op in OPS and OPS[op].is_costly for op in self.ops):
            return False
        return len(self.ops) <= {0: 6, 1: 1}.get(len(self.loads), 0)


def inlined_work(value: Value, realized: Realized) -> InlinedWork:
    work, seen, pending = InlinedWork(), {value}, [value]
    while pending:
        current = pending.pop()
        if current in realized:
            work.loads.append(current)
            continue
        if isinstance(current, Pointwise | Reduction):
            work.ops.append(current.op)
        elif isinstance(current, TensorBox) and current.node:
            work.nodes.append(current.node)
        work.has_pieces |= isinstance(current, Concat)
        pending += [each for each in dict.fromkeys(current.inputs) if each not in seen]
        seen.update(current.inputs)
    return work


@dataclass(frozen=True)
class _Element:
    """The one of a value's elements that a turn of the loops needs, on behalf of an op."""

    value: Value
    place: Place
    origin: fx.Node | None = field(compare=False)


_Recipe = tuple[str, object, list[_Element]]
"""The op, detail and operands of an element's statement. Without an op, it is its operand."""


def _broadcast(value: Value, place: Sequence[Index], origin: fx.Node | None) -> _Element:
    """The element of `value` that lies at `place` once it is broadcast to fit."""
    padded = [Index()] * len(value.shape) + [*place]
    pairs = zip(value.shape, padded[len(place) :], strict=True)
    return _Element(value, tuple(Index() if size == 1 else at for size, at in pairs), origin)


class _Builder:
    """Fills one nest with the statements that compute `root`."""

    def __init__(
        self, domain: LoopDomain, device: torch.device, realized: Realized, root: Value
    ) -> None:
        self.domain, self.realized, self.root = domain, realized, root
        self.kernel = Kernel(domain.sizes, domain.reduced, device)
        self.may_cut = True

    def store(self, result: _Element, access: Access) -> None:
        """Depth first: an element is met once to find its operands, and again when it has them."""
        numbers: dict[_Element, int] = {}
        pending: list[tuple[_Element, _Recipe | None]] = [(result, None)]
        while pending:
            element, recipe = pending.pop()
            if recipe is not None:
                op, detail, inputs = recipe
                operands = tuple(numbers[each] for each in inputs)
                statement = Statement(op, element.value.dtype, operands, detail, element.origin)
                numbers[element] = self.kernel.add(statement) if op else operands[0]
            elif element not in numbers:
                recipe = self._recipe_for(element)
                pending += [(element, recipe), *((each, None) for each in reversed(recipe[-1]))]
        dtype, origin = result.value.dtype, result.origin
        self.kernel.add(Statement("store", dtype, (numbers[result],), access, origin))
        if origin is not None:
            self.kernel.origins.add(origin)

    def _recipe_for(self, element: _Element) -> _Recipe:
        value, place, origin = element.value, element.place, element.origin
        op = ""
        match value:
            case _ if value is not self.root and (buffer := self.realized.get(value)):
                return "load", Access(buffer, dot(place, buffer.strides)), []
            case View(inputs=(base,)) if base in self.realized:
                return "load", Access(self.realized[base], value.address_of(place)), []
            case Position():
                return "position", dot(place, value.strides), []
            case Number(dtype=dtype) if dtype in HALVES:  # No target has literals of 16 bits.
                return "cast", None, [_Element(replace(value, dtype=torch.float32), (), origin)]
            case Number():
                return "argument" if isinstance(value.value, Expr) else "constant", value.value, []
            case Concat():
                return "", None, [self._piece(value, place, origin)]
            case Pointwise() | TensorBox() if self._repeats_work(element):
                raise _Realize(value, origin, "it is broadcast, so fusing would repeat its work")
            case Reduction() if value is not self.root:
                raise _Realize(value, origin)
            case Pointwise() | Reduction():
                op = value.op
            case Reindexed():
                place = tuple(value.locate(place))
            case View(inputs=(TensorBox() as base,)):
                place = self._unravel(value.address_of(place), base, origin)
            case TensorBox(node=fx.Node() as node):
                origin = maker_of(node)
                self.kernel.origins.add(origin)
        return op, None, [_broadcast(each, place, origin) for each in value.inputs]

    def _repeats_work(self, element: _Element) -> bool:
        """Work that is broadcast along an outer loop would be done again on each of its turns."""
        value, axes = element.value, {axis for index in element.place for axis in index.axes}
        if axes == set(range(len(axes))) or (isinstance(value, TensorBox) and not value.node):
            return False
        return not inlined_work(value, self.realized).is_cheap

    def _unravel(self, index: Index, base: TensorBox, origin: fx.Node | None) -> Place:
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
                raise _OtherLoops([self.domain.split(axis, inner)])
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

    def _piece(self, concat: Concat, place: Place, origin: fx.Node | None) -> _Element:
        dim, index, starts = concat.dim, place[concat.dim], _starts(concat)
        for piece, start in zip(concat.inputs, starts, strict=True):
            if self._within(index, start, start + piece.shape[dim]):
                inside = (*place[:dim], index + Index(-start), *place[dim + 1 :])
                return _broadcast(piece, inside, origin)
        match index.terms:
            case ((axis, 1),) if self.may_cut and axis not in self.kernel.reduced:
                size = self.kernel.sizes[axis]
                # No piece has a negative length, so a loop that runs to the end passes each start.
                is_to_the_end = index.offset in starts and index.offset + size == concat.shape[dim]
                later = starts[starts.index(index.offset) + 1 :] if is_to_the_end else starts[1:]
                for at in (start - index.offset for start in later):
                    is_inside = is_to_the_end or (is_at_least(at, 0) and is_at_least(size, at))
                    if 0 < hint(at) < hint(size) and is_inside:
                        raise _OtherLoops(self.domain.cut(axis, at))
        raise _Realize(concat, origin, "the loops cannot be cut where its pieces meet")
