"""Ops whose result depends on where an element is: ranges, triangles, padding and slices."""

from collections.abc import Sequence
from typing import Any

import torch

from minidynamo.codegen.decompositions.arithmetic import choose
from minidynamo.codegen.decompositions.movement import cat, clone
from minidynamo.codegen.decompositions.rules import aten, constant, decomposes, dims_of, fitting
from minidynamo.codegen.sizes import Shape, Size, hint, is_at_least, shape_of, size_of
from minidynamo.codegen.values import (
    Unsupported,
    Value,
    cast,
    concat,
    expand,
    narrow,
    position,
    unsqueeze,
)
from minidynamo.tensors.size_rules import put


@decomposes(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(out: torch.Tensor, *bounds: Any, **options: Any) -> Value:
    if not all(isinstance(bound, int | torch.SymInt) for bound in bounds):
        raise Unsupported("ATen rounds a range of floats in its own way")
    counted = position(shape_of(out), [0])
    counted = counted * bounds[2] if len(bounds) == 3 else counted
    return clone(out, counted + bounds[0] if len(bounds) > 1 else counted, **options)


@decomposes(aten.stack.default)
def stack(out: torch.Tensor, pieces: Sequence[Value], dim: int = 0) -> Value:
    return cat(out, [unsqueeze(piece, constant(dim) % out.dim()) for piece in pieces], dim)


def _diagonal_number(x: Value) -> Value:
    rank = len(x.shape)
    return position(x.shape, [rank - 1]) - position(x.shape, [rank - 2])


@decomposes(aten.tril.default)
def tril(out: torch.Tensor, x: Value, diagonal: Any = 0) -> Value:
    return choose(out, _diagonal_number(x) <= diagonal, x, 0)


@decomposes(aten.triu.default)
def triu(out: torch.Tensor, x: Value, diagonal: Any = 0) -> Value:
    return choose(out, _diagonal_number(x) >= diagonal, x, 0)


@decomposes(aten.flip.default)
def flip(out: torch.Tensor, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims_of(x, dims) if dims else []:
        x = narrow(x, dim, x.shape[dim] - 1, x.shape[dim], step=-1)
    return x


def _known_size(size: Size) -> Size:
    if not is_at_least(size, 0):
        raise Unsupported("a width may be negative")
    return size


def _block(value: Any, like: Value, shape: Shape) -> Value:
    return expand(cast(value, like.dtype), shape)


@decomposes(aten.constant_pad_nd.default)
def pad(out: torch.Tensor, x: Value, widths: Sequence[Any], value: Any = 0) -> Value:
    for pair in range(len(widths) // 2):
        dim = len(x.shape) - 1 - pair
        before, after = (
            _block(fitting(value, x.dtype), x, put(x.shape, dim, _known_size(size_of(width))))
            for width in widths[2 * pair : 2 * pair + 2]
        )
        x = concat([before, x, after], dim)
    return x


@decomposes(aten.slice_scatter.default)
def slice_scatter(
    out: torch.Tensor,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    if constant(step) != 1:
        raise Unsupported("the slice has gaps")
    dim, first = constant(dim) % len(x.shape), size_of(0 if start is None else start)
    if hint(first) < 0:
        first = x.shape[dim] - _known_size(-first)
    after = _known_size(first) + source.shape[dim]
    rest = narrow(x, dim, after, _known_size(x.shape[dim] - after))
    return concat([narrow(x, dim, 0, first), source.to(x.dtype), rest], dim)


@decomposes(aten.select_scatter.default)
def select_scatter(out: torch.Tensor, x: Value, source: Value, dim: int, index: Any) -> Value:
    return slice_scatter(out, x, unsqueeze(source, constant(dim) % len(x.shape)), dim, index)


@decomposes(aten.slice_backward.default)
def slice_backward(out: torch.Tensor, grad: Value, sizes: Any, *where: Any) -> Value:
    return slice_scatter(out, _block(0, grad, shape_of(out)), grad, *where)


@decomposes(aten.select_backward.default)
def select_backward(out: torch.Tensor, grad: Value, sizes: Any, dim: int, index: Any) -> Value:
    return select_scatter(out, _block(0, grad, shape_of(out)), grad, dim, index)
