"""Sums, means and extremes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from minidynamo.codegen.decompositions.arithmetic import is_nan
from minidynamo.codegen.decompositions.rules import aten, decomposes, dims_of, widen, widen_float
from minidynamo.codegen.ops import HALVES, arithmetic_type
from minidynamo.codegen.sizes import Size
from minidynamo.codegen.values import Unsupported, Value, apply, position, reduce, squeeze, where


def count(x: Value, dims: Sequence[int]) -> Size:
    return math.prod(x.shape[dim] for dim in dims)


def mean(x: Value, dims: Sequence[int]) -> Value:
    return reduce("sum", x, dims) / count(x, dims)


def shaped(result: Value, dims: Sequence[int], keepdim: bool) -> Value:
    return result if keepdim else squeeze(result, dims)


def _without_bools(x: Value) -> Value:
    return x.to(torch.uint8) if x.dtype == torch.bool else widen(x)


def fold(
    op: str, out: torch.Tensor, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    """`sum(x, dtype=...)` and its like convert first, and fold in the dtype of the result."""
    if op == "prod" and out.dtype in HALVES:
        raise Unsupported("ATen rounds each step of a 16-bit product")
    if out.dtype == torch.bool:
        op = {"sum": "max", "prod": "min"}.get(op, op)
    return reduce(op, _without_bools(x.to(out.dtype)), dims_of(x, dim), keepdim)


decomposes(aten.sum.default, aten.sum.dim_IntList)(functools.partial(fold, "sum"))
decomposes(aten.prod.default, aten.prod.dim_int)(functools.partial(fold, "prod"))
decomposes(aten.max.default, aten.amax.default)(functools.partial(fold, "max"))
decomposes(aten.min.default, aten.amin.default)(functools.partial(fold, "min"))


@decomposes(aten.mean.default, aten.mean.dim)
def average(
    out: torch.Tensor, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    """Unlike `sum`, on the CPU it does not round the terms to a 16-bit `dtype`."""
    dims = dims_of(x, dim)
    terms = x.to(arithmetic_type(out.dtype) if out.device.type == "cpu" else out.dtype)
    return shaped(mean(widen_float(terms), dims), dims, keepdim)


def extreme_and_place(
    op: str, out: Any, x: Value, dim: Any = None, keepdim: bool = False
) -> tuple[Value, Value]:
    """Two passes: find the extreme, then the first place that holds it. NaN beats any number."""
    dims, x = dims_of(x, dim), _without_bools(x)
    extreme = reduce(op, x, dims)
    found = apply("eq", x, extreme)
    if x.dtype.is_floating_point:
        found = found | is_nan(x)
    place = reduce("min", where(found, position(x.shape, dims), count(x, dims)), dims)
    return shaped(extreme, dims, keepdim), shaped(place, dims, keepdim)


decomposes(aten.max.dim)(functools.partial(extreme_and_place, "max"))
decomposes(aten.min.dim)(functools.partial(extreme_and_place, "min"))
decomposes(aten.argmax.default)(lambda *args, **kw: extreme_and_place("max", *args, **kw)[1])
decomposes(aten.argmin.default)(lambda *args, **kw: extreme_and_place("min", *args, **kw)[1])
