"""The loop IR, which every target prints: a nest of loops around straight-line statements.

    for i0 in range(64):
        for i1 in range(512):  # reduced
            v0: float32 = load x[i0 * 512 + i1]
            v1: float32 = exp(v0)
            v2: float32 = sum(v1)
            v3: float32 = div(v0, v2)
            store y[i0 * 512 + i1] = v3

A fold such as `sum` stands for its result over all the reduced axes, so `v3` needs a second pass
over the row. A statement is computed once for each point of the axes that it varies along.
Inductor's counterpart is `LoopBody`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx

from minidynamo.codegen.ops import FOLDS, type_name
from minidynamo.codegen.sizes import Index, Shape, Size, hint
from minidynamo.settings import switches
from minidynamo.tensors.expressions import Expr


@dataclass(eq=False)
class Buffer:
    """A tensor in memory, held by the variable `name` of the wrapper."""

    name: str
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    home: Buffer | None = None
    """If it gets no memory of its own, the buffer whose memory it moves into."""

    updates_input: bool = False
    """Whether its home is an input of the graph."""

    @property
    def elements(self) -> int:
        return math.prod(map(hint, self.shape))


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    index: Index
    """Counted in elements from the buffer's first."""


@dataclass(frozen=True)
class Statement:
    op: str
    """An entry of `OPS` or `FOLDS`, "cast", or one of those listed under `detail`."""

    dtype: torch.dtype

    operands: tuple[int, ...] = ()
    """The numbers of earlier statements."""

    detail: Any = None
    """An `Access` for "load" and "store", an `Index` for "position", a number for "constant",
    and an `Expr` for "argument"."""

    origin: fx.Node | None = None
    """The ATen op that it is a part of."""


@dataclass(eq=False)
class Kernel:
    sizes: Shape
    """Of each axis, outermost first, in the order in which memory is best walked."""

    reduced: frozenset[int]
    device: torch.device
    body: list[Statement] = field(default_factory=list)

    axes: list[frozenset[int]] = field(default_factory=list)
    """For each statement, the axes that it varies along."""

    passes: list[int] = field(default_factory=list)
    """For each statement, how many passes over the reduced axes must end before it is known."""

    origins: set[fx.Node] = field(default_factory=set)
    _numbers: dict[Any, int] = field(default_factory=dict)

    def add(self, statement: Statement) -> int:
        """Append a statement, unless the same one is there already, and return its number."""
        op, operands, detail = statement.op, statement.operands, statement.detail
        key = (op, statement.dtype, operands, repr(detail) if op == "constant" else detail)
        if operands and not switches().cse:  # Then two ops share nothing but loads and constants.
            key = (*key[:3], (detail, statement.origin))
        if key not in self._numbers:
            self._numbers[key] = len(self.body)
            self.body.append(statement)
            self.axes.append(self._axes_of(statement))
            self.passes.append(max((self.passes[n] for n in operands), default=0) + (op in FOLDS))
        return self._numbers[key]

    def _axes_of(self, statement: Statement) -> frozenset[int]:
        match statement.detail:
            case Access(index=index) | (Index() as index):
                return index.axes
        if statement.op in FOLDS:
            return frozenset(self.parallel)
        return frozenset().union(*(self.axes[number] for number in statement.operands))

    @property
    def parallel(self) -> list[int]:
        return [axis for axis in range(len(self.sizes)) if axis not in self.reduced]

    def elements(self, axes: Iterable[int] | None = None) -> int:
        """How many points there are along some axes, or all, at the sizes that were traced."""
        sizes = self.sizes if axes is None else [self.sizes[axis] for axis in axes]
        return math.prod(map(hint, sizes))

    def numbers_of(self, *ops: str) -> list[int]:
        return [number for number, statement in enumerate(self.body) if statement.op in ops]

    def accesses(self, *ops: str) -> list[Access]:
        return [statement.detail for statement in self.body if statement.op in ops]

    def buffers(self, *ops: str) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for access in self.accesses(*ops)))

    def indices(self) -> Iterator[Index]:
        yield from (access.index for access in self.accesses("load", "store"))
        yield from (self.body[number].detail for number in self.numbers_of("position"))

    def run_time_sizes(self) -> list[Expr]:
        """The symbolic numbers that shape the loops and the addresses."""
        sizes = [*self.sizes]
        for index in self.indices():
            sizes += [*(step for _, step in index.terms), index.offset]
        return [size for size in sizes if isinstance(size, Expr)]

    def bytes_moved(self, op: str) -> int:
        return sum(
            min(self.elements(access.index.axes), access.buffer.elements)
            * access.buffer.dtype.itemsize
            for access in self.accesses(op)
        )

    def is_per_element(self, number: int) -> bool:
        """Whether a statement sits inside the loops over the reduced axes."""
        return not self.axes[number].isdisjoint(self.reduced)

    def needed_by(
        self, roots: Iterable[int], known: Callable[[int], bool] | None = None
    ) -> list[int]:
        """`roots` and all that they are computed from, in order, without looking behind `known`."""
        needed = set(roots)
        for number in range(max(needed, default=-1), -1, -1):
            if number in needed and not (known and known(number)):
                needed.update(self.body[number].operands)
        return sorted(needed)

    def copy_into(
        self,
        other: Kernel,
        numbers: Iterable[int] | None = None,
        counters: Mapping[int, Index] | None = None,
        rewrite: Callable[[Statement], Statement | int] = lambda statement: statement,
    ) -> Kernel:
        """Append statements to another kernel, with its `counters` in place of ours.

        `rewrite` may replace each, or give the number of one there that has the same value.
        """
        if counters is not None and all(Index.along(old) == new for old, new in counters.items()):
            counters = None
        moved: dict[int, int] = {}
        for number in range(len(self.body)) if numbers is None else numbers:
            old = self.body[number]
            detail = old.detail
            if counters is not None and isinstance(detail, Access):
                detail = Access(detail.buffer, detail.index.substitute(counters))
            elif counters is not None and isinstance(detail, Index):
                detail = detail.substitute(counters)
            operands = tuple(moved[operand] for operand in old.operands if operand in moved)
            new = rewrite(Statement(old.op, old.dtype, operands, detail, old.origin))
            moved[number] = new if isinstance(new, int) else other.add(new)
        other.origins |= self.origins
        return other

    def copy(self) -> Kernel:
        lists = self.body.copy(), self.axes.copy(), self.passes.copy()
        return Kernel(
            self.sizes, self.reduced, self.device, *lists, {*self.origins}, {**self._numbers}
        )

    def blank(self) -> Kernel:
        return Kernel(self.sizes, self.reduced, self.device)

    def keeping_stores(self, wanted: Callable[[Buffer], bool]) -> Kernel:
        """Only the stores to some buffers, and what they need.

        If that leaves no fold, and no store that is done once for each row, no axis is reduced.
        """
        stores = [n for n in self.numbers_of("store") if wanted(self.body[n].detail.buffer)]
        needed, kept = self.needed_by(stores), self.blank()
        if all(map(self.is_per_element, stores)) and not set(needed) & {*self.numbers_of(*FOLDS)}:
            kept.reduced = frozenset()
        return self.copy_into(kept, needed)

    def with_loops(self, sizes: Iterable[Size], counters: Mapping[int, Index]) -> Kernel:
        """The same work in other loops, given each of our counters in terms of theirs."""
        reduced = frozenset().union(*(counters[axis].axes for axis in self.reduced))
        return self.copy_into(Kernel(tuple(sizes), reduced, self.device), counters=counters)

    def reordered(self, order: list[int]) -> Kernel:
        """With the loops nested in another order, given outermost first."""
        counters = {axis: Index.along(place) for place, axis in enumerate(order)}
        return self.with_loops((self.sizes[axis] for axis in order), counters)

    def coalesced(self) -> Kernel:
        """Make one loop of two wherever every access runs on from the inner into the outer."""
        indices = set(self.indices())
        sizes: list[Size] = []
        counters: dict[int, Index] = {}
        for axis, size in enumerate(self.sizes):
            if (
                axis > 0
                and (axis in self.reduced) == (axis - 1 in self.reduced)
                and all(index.step(axis - 1) == index.step(axis) * size for index in indices)
            ):
                sizes[-1] *= size
                counters[axis - 1] = Index()
            else:
                sizes.append(size)
            counters[axis] = Index.along(len(sizes) - 1)
        return self if len(sizes) == len(self.sizes) else self.with_loops(sizes, counters)

    @property
    def reduces_rows(self) -> bool:
        """Whether the reduced axes are the innermost ones."""
        return bool(self.reduced) and min(self.reduced) == len(self.parallel)

    @property
    def is_split(self) -> bool:
        """Whether several workers share each reduction, so that there can be no second pass.

        Otherwise a worker has whole reductions to itself, and a second pass finds them cached.
        """
        if not self.numbers_of(*FOLDS):
            return False
        length = self.elements(self.reduced)
        if self.reduces_rows:
            return length > (2**16 if self.elements(self.parallel) < 8 else 2**20)
        first = min(self.reduced, default=0)
        return length * min(self.elements(a for a in self.parallel if a > first), 256) > 2**17

    @property
    def needs_second_pass(self) -> bool:
        """Whether a loop over the reduced axes uses the result of an earlier one."""
        return any(
            passes > (statement.op in FOLDS)
            and (statement.op in FOLDS or self.is_per_element(number))
            for number, (statement, passes) in enumerate(zip(self.body, self.passes, strict=True))
        )

    def __str__(self) -> str:
        lines = [
            f"{'    ' * axis}for i{axis} in range({size}):{'  # reduced' * (axis in self.reduced)}"
            for axis, size in enumerate(self.sizes)
        ]
        indent = "    " * len(self.sizes)
        return "\n".join(lines + [indent + _spell(*each) for each in enumerate(self.body)])


def _spell(number: int, statement: Statement) -> str:
    def bracketed(size: Size) -> str:
        return f"({size})" if " " in str(size) else str(size)

    operands = ", ".join(f"v{operand}" for operand in statement.operands)
    match statement.op, statement.detail:
        case "store", Access(buffer, index):
            return f"store {buffer.name}[{index.spell(bracketed)}] = {operands}"
        case "load", Access(buffer, index):
            value = f"load {buffer.name}[{index.spell(bracketed)}]"
        case "position", index:
            value = index.spell(bracketed)
        case "constant" | "argument", known:
            is_single = statement.dtype == torch.float32 and isinstance(known, float)
            value = str(np.float32(known)) if is_single else repr(known)
        case op, _:
            value = f"{op}({operands})"
    return f"v{number}: {type_name(statement.dtype)} = {value}"
