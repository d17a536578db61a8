"""Lazy values: what an ATen op computes, written with primitives on whole tensors.

A value is a recipe for one element, given its index. It has no memory until the scheduler
*realizes* it; till then it is computed inside whichever loop reads it, which is what fuses ops.
The functions at the end are the vocabulary of `decompositions/`.

Inductor's counterparts are `Pointwise`, `Reduction` and the views of `ir.py`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from minidynamo.codegen.ops import HALVES, OPS, TYPES, arithmetic_type, type_name
from minidynamo.codegen.sizes import (
    Index,
    Shape,
    Size,
    contiguous_strides,
    dot,
    is_at_least,
    size_of,
)
from minidynamo.tensors.expressions import Expr
from minidynamo.tensors.numbers import SYMBOLIC
from minidynamo.tensors.size_rules import put


class Unsupported(Exception):
    """A decomposition cannot match ATen for these arguments. The message says why."""


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


@dataclass(eq=False, repr=False)
class Value:
    shape: Shape
    dtype: torch.dtype
    inputs: tuple[Value, ...] = field(default=(), init=False)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __invert__(self) -> Value:
        return apply("not", self) if self.dtype == torch.bool else self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a lazy value is neither true nor false")

    def to(self, dtype: torch.dtype) -> Value:
        return cast(self, dtype)


@dataclass(eq=False, repr=False)
class Number(Value):
    """A constant, or a symbolic number that the kernel takes as an argument."""

    value: bool | int | float | Expr


@dataclass(eq=False, repr=False)
class Position(Value):
    """Each element is the dot product of its own index and `strides`."""

    strides: Shape


@dataclass(eq=False, repr=False)
class Derived(Value):
    """A value that is computed from others."""

    inputs: tuple[Value, ...] = field()


@dataclass(eq=False, repr=False)
class Pointwise(Derived):
    """An entry of the op table, or "cast". The inputs broadcast."""

    op: str


@dataclass(eq=False, repr=False)
class Reduction(Derived):
    """A fold of the input along `dims`, which are dropped, or stay in the shape with size 1."""

    op: str
    dims: tuple[int, ...]

    def result_at(self, place: Sequence[Index]) -> list[Index]:
        """Where the result lies that an element of the input is folded into."""
        if len(self.shape) < len(place):
            return [at for dim, at in enumerate(place) if dim not in self.dims]
        return [Index() if dim in self.dims else at for dim, at in enumerate(place)]


@dataclass(eq=False, repr=False)
class Concat(Derived):
    dim: int


@dataclass(eq=False, repr=False)
class Reindexed(Derived):
    """The input's elements in other places: `locate` maps an index here to an index there."""

    locate: Callable[[Sequence[Index]], Sequence[Index]]


@dataclass(eq=False, repr=False)
class TensorBox(Derived):
    """A value with the strides that it has, or would have, in memory.

    It is its input, broadcast. Without an input, it comes from outside: from the caller or ATen.
    """

    strides: Shape
    node: fx.Node | None


@dataclass(eq=False, repr=False)
class View(Derived):
    """Any of ATen's views, as the part of its input's storage that it covers."""

    strides: Shape
    offset: Size

    def address_of(self, place: Sequence[Index]) -> Index:
        return dot(place, self.strides) + Index(self.offset)


def number(value: Any, dtype: torch.dtype) -> Value:
    """A Python number, converted as ATen converts one: floats round and integers wrap."""
    if isinstance(value, SYMBOLIC):
        value = size_of(value)
    if isinstance(value, Expr):
        return cast(Number((), arithmetic_type(dtype), value), dtype)
    if not isinstance(value, bool | int | float):
        raise Unsupported(f"it takes a {type(value).__name__}")
    if not dtype.is_floating_point:
        return Number((), dtype, _wrapped(value, dtype))
    rounded = torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).item()
    return Number((), dtype, rounded)


def _wrapped(value: int | float, dtype: torch.dtype) -> int:
    if dtype == torch.bool:
        return bool(value)
    if not math.isfinite(value):
        raise Unsupported(f"{value} is not a value of {type_name(dtype)}")
    limits = torch.iinfo(dtype)
    return (int(value) - limits.min) % 2**limits.bits + limits.min


def cast(value: Any, dtype: torch.dtype) -> Value:
    if dtype not in TYPES:
        raise Unsupported(f"kernels have no {type_name(dtype)}")
    if not isinstance(value, Value):
        return number(value, dtype)
    if value.dtype == dtype:
        return value
    if isinstance(value, Number) and not isinstance(value.value, Expr):
        return number(value.value, dtype)
    if torch.float32 not in (value.dtype, dtype) and (value.dtype in HALVES or dtype in HALVES):
        return cast(cast(value, torch.float32), dtype)
    if dtype == torch.bool:
        return apply("ne", value, 0)
    if value.dtype.is_floating_point and dtype == torch.uint8:
        return cast(cast(value, torch.int64), dtype)  # So that negative numbers wrap.
    return Pointwise(value.shape, dtype, (value,), "cast")


# NumPy's loop for the xor of bools may compare their bytes, and any byte but 0 is true.
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "xor": "ne"}


def apply(op: str, *operands: Any) -> Value:
    """A primitive on values of one dtype. Python numbers take that dtype."""
    typed = operands[1:] if op == "where" else operands
    dtype = next(operand.dtype for operand in typed if isinstance(operand, Value))
    if dtype == torch.bool:
        op = _ON_BOOLS.get(op, op)
        if OPS[op].gives_bool:
            return apply(op, *(cast(operand, torch.uint8) for operand in operands))
        if op not in ("and", "or", "not", "where"):
            raise Unsupported(f"there is no {op} of bools")
    if OPS[op].floats_only and not dtype.is_floating_point:
        raise Unsupported(f"there is no {op} of integers")
    inputs = tuple(item if isinstance(item, Value) else number(item, dtype) for item in operands)
    assert dtype not in HALVES and all(item.dtype == dtype for item in inputs[-len(typed) :]), op
    shape = broadcast_shapes(item.shape for item in inputs)
    return Pointwise(shape, torch.bool if OPS[op].gives_bool else dtype, inputs, op)


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    dims = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in dims)[::-1]


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    return apply("where", condition, if_true, if_false)


def reduce(op: str, value: Value, dims: Iterable[int], keepdim: bool = True) -> Value:
    dims = tuple(sorted(dims))
    if all(value.shape[dim] == 1 for dim in dims):
        return value if keepdim else squeeze(value, dims)
    if not all(is_at_least(value.shape[dim], 1) for dim in dims):
        raise Unsupported("it may reduce over no elements")
    if keepdim:
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(value.shape))
    else:
        shape = tuple(size for dim, size in enumerate(value.shape) if dim not in dims)
    return Reduction(shape, value.dtype, (value,), op, dims)


def position(shape: Shape, dims: Sequence[int]) -> Value:
    """The index of each element among `dims`, counted in row-major order."""
    steps = dict(zip(dims, contiguous_strides([shape[dim] for dim in dims]), strict=True))
    kept = tuple(size if dim in steps else 1 for dim, size in enumerate(shape))
    return Position(kept, torch.int64, tuple(steps.get(dim, 0) for dim in range(len(shape))))


def expand(value: Value, shape: Shape) -> TensorBox:
    return TensorBox(shape, value.dtype, (value,), contiguous_strides(shape), None)


def squeeze(value: Value, dims: Sequence[int]) -> Value:
    kept = [dim for dim in range(len(value.shape)) if dim not in dims]

    def locate(index: Sequence[Index]) -> list[Index]:
        return [index[kept.index(d)] if d in kept else Index() for d in range(len(value.shape))]

    return Reindexed(tuple(value.shape[dim] for dim in kept), value.dtype, (value,), locate)


def unsqueeze(value: Value, dim: int) -> Value:
    shape = (*value.shape[:dim], 1, *value.shape[dim:])
    return Reindexed(shape, value.dtype, (value,), lambda index: [*index[:dim], *index[dim + 1 :]])


def narrow(value: Value, dim: int, start: Size, length: Size, step: int = 1) -> Value:
    def locate(index: Sequence[Index]) -> list[Index]:
        return [*index[:dim], index[dim] * step + Index(start), *index[dim + 1 :]]

    return Reindexed(put(value.shape, dim, length), value.dtype, (value,), locate)


def concat(pieces: Sequence[Value], dim: int) -> Value:
    kept = tuple(piece for piece in pieces if piece.shape[dim] != 0)
    if len(kept) < 2:
        return (kept or pieces)[0]
    shape = put(kept[0].shape, dim, sum(piece.shape[dim] for piece in kept))
    return Concat(shape, kept[0].dtype, kept, dim)
