"""Sizes that may be symbolic, and indices that are linear in the counters of a loop nest.

Code generation adds no guards: a backward graph is compiled long after the guards were installed.
So it acts only on what it can prove (`is_at_least`, `divide`), and uses hints only for choices
that are right either way. Inductor does this with sympy, in `sizevars.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from minidynamo.tensors import Expr, expression_of
from minidynamo.tensors.expressions import bounds

Size = int | Expr
Shape = tuple[Size, ...]


def size_of(number: Any) -> Size:
    return number if type(number) is int else expression_of(number).plain()


def shape_of(fake: Any) -> Shape:
    return tuple(map(size_of, fake.shape))


def strides_of(fake: Any) -> Shape:
    return tuple(map(size_of, fake.stride()))


def hint(size: Size) -> int:
    """The value in the call that was traced."""
    return size.hint if isinstance(size, Expr) else size


def elements_of(fake: Any) -> int:
    """How many there are in the call that was traced."""
    return math.prod(map(hint, shape_of(fake)))


def is_at_least(size: Size, least: Size) -> bool:
    """True only if it holds for every value of the symbols."""
    margin = size - least
    return (bounds(margin)[0] if isinstance(margin, Expr) else margin) >= 0


def divide(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if it is whole for every value of the symbols."""
    if hint(divisor) == 0 or hint(dividend) % hint(divisor):
        return None
    quotient = dividend // divisor
    return quotient if quotient * divisor == dividend else None


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Index:
    """`offset + step * i0 + step * i1 + ...`, where `i0` counts along axis 0 of a loop nest."""

    offset: Size = 0
    terms: tuple[tuple[int, Size], ...] = ()
    """Pairs of an axis and its step, ordered by axis. No step is zero."""

    @staticmethod
    def along(axis: int) -> Index:
        return Index(0, ((axis, 1),))

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(axis for axis, _ in self.terms)

    def step(self, axis: int) -> Size:
        return dict(self.terms).get(axis, 0)

    def __add__(self, other: Index) -> Index:
        steps = dict(self.terms)
        for axis, step in other.terms:
            steps[axis] = steps.get(axis, 0) + step
        terms = tuple((axis, steps[axis]) for axis in sorted(steps) if steps[axis] != 0)
        return Index(self.offset + other.offset, terms)

    def __mul__(self, factor: Size) -> Index:
        if factor == 0:
            return Index()
        return Index(self.offset * factor, tuple((axis, by * factor) for axis, by in self.terms))

    def substitute(self, counters: Mapping[int, Index]) -> Index:
        """The same place in another loop nest, given each old counter in terms of the new."""
        return sum((counters[axis] * step for axis, step in self.terms), Index(self.offset))

    def extremes(self, sizes: Sequence[Size]) -> tuple[Size, Size] | None:
        """The least and the greatest value, or None if the sign of a step is not known."""
        low = high = self.offset
        for axis, step in self.terms:
            if is_at_least(step, 0):
                high += step * (sizes[axis] - 1)
            elif is_at_least(0, step):
                low += step * (sizes[axis] - 1)
            else:
                return None
        return low, high

    def spell(self, name: Callable[[Size], str], counter: str = "i{}") -> str:
        parts = [
            counter.format(axis) + ("" if step == 1 else f" * {name(step)}")
            for axis, step in self.terms
        ]
        return " + ".join(parts + [name(self.offset)] * (self.offset != 0 or not parts))


def dot(index: Sequence[Index], strides: Sequence[Size]) -> Index:
    """Where an element lies in memory, given its index along each dim."""
    return sum((each * stride for each, stride in zip(index, strides, strict=True)), Index())


def row_major(axes: Sequence[int], sizes: Sequence[Size]) -> Index:
    """One counter that runs through several axes, the last fastest."""
    return dot([Index.along(axis) for axis in axes], contiguous_strides([sizes[a] for a in axes]))
