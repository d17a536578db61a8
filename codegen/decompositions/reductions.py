"""Sums, extremes, variances and norms."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from minidynamo.codegen.decompositions.arithmetic import clamp, is_infinite, is_nan
from minidynamo.codegen.decompositions.rules import (
    aten,
    constant,
    decomposes,
    dims_of,
    promote,
    widen,
    widen_float,
)
from minidynamo.codegen.ops import HALVES, arithmetic_type
from minidynamo.codegen.sizes import Size, product
from minidynamo.codegen.values import (
    Unsupported,
    Value,
    apply,
    number,
    position,
    reduce,
    squeeze,
    where,
)


def count(x: Value, dims: Sequence[int]) -> Size:
    return product(x.shape[dim] for dim in dims)


def mean(x: Value, dims: Sequence[int]) -> Value:
    return reduce("sum", x, dims) / count(x, dims)


def _shaped(result: Value, dims: Sequence[int], keepdim: bool) -> Value:
    return result if keepdim else squeeze(result, dims)


def _without_bools(x: Value) -> Value:
    return x.to(torch.uint8) if x.dtype == torch.bool else widen(x)


def _fold(
    op: str, out: torch.Tensor, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    """`sum(x, dtype=...)` and its like convert first, and fold in the dtype of the result."""
    if op == "prod" and out.dtype in HALVES:
        raise Unsupported("ATen rounds each step of a 16-bit product")
    if out.dtype == torch.bool:
        op = {"sum": "max", "prod": "min"}.get(op, op)
    return reduce(op, _without_bools(x.to(out.dtype)), dims_of(x, dim), keepdim)


decomposes(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_fold, "sum"))
decomposes(aten.prod.default, aten.prod.dim_int)(functools.partial(_fold, "prod"))
decomposes(aten.max.default, aten.amax.default)(functools.partial(_fold, "max"))
decomposes(aten.min.default, aten.amin.default)(functools.partial(_fold, "min"))


def _quantify(
    op: str, out: torch.Tensor, x: Value, dim: Any = None, keepdim: bool = False
) -> Value:
    truth = x.to(torch.bool)
    return truth if dim in ([], ()) else _fold(op, out, truth, dim, keepdim)


decomposes(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_quantify, "max"))
decomposes(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_quantify, "min"))


@decomposes(aten.mean.default, aten.mean.dim)
def average(
    out: torch.Tensor, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    """Unlike `sum`, on the CPU it does not round the terms to a 16-bit `dtype`."""
    dims = dims_of(x, dim)
    terms = x.to(arithmetic_type(out.dtype) if out.device.type == "cpu" else out.dtype)
    return _shaped(mean(widen_float(terms), dims), dims, keepdim)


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
    return _shaped(extreme, dims, keepdim), _shaped(place, dims, keepdim)


decomposes(aten.max.dim)(functools.partial(extreme_and_place, "max"))
decomposes(aten.min.dim)(functools.partial(extreme_and_place, "min"))
decomposes(aten.argmax.default)(lambda *args, **kw: extreme_and_place("max", *args, **kw)[1])
decomposes(aten.argmin.default)(lambda *args, **kw: extreme_and_place("min", *args, **kw)[1])


def _careful_mean(x: Value, dims: Sequence[int]) -> Value:
    """Like ATen's running mean, it cannot overflow, and that of equal numbers is exact."""
    estimate = reduce("sum", x * (1 / number(count(x, dims), x.dtype)), dims)
    return clamp(estimate, reduce("min", x, dims), reduce("max", x, dims))


@decomposes(aten.var_mean.correction)
def var_mean(
    out: Any, x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Value, Value]:
    """In float64 on the CPU, like ATen: squares of float32 overflow where the root would not."""
    dims, given, x = dims_of(x, dim), x.dtype, widen_float(x)
    if (out[0] if isinstance(out, tuple | list) else out).device.type == "cpu":
        x = x.to(torch.float64)
    correction = 1 if correction is None else constant(correction)
    size = count(x, dims)
    if size <= correction if isinstance(size, int) else correction > 1:
        raise Unsupported("ATen warns that there are too few elements")
    center = mean(x, dims) if x.dtype.itemsize > given.itemsize else _careful_mean(x, dims)
    deviation = x - center
    freedom = size - correction if isinstance(size, int) else number(size, x.dtype) - correction
    variance = reduce("sum", deviation * deviation, dims) / freedom
    center = where(is_nan(variance), variance, center)  # An infinity spoils a running mean.
    return _shaped(variance, dims, keepdim), _shaped(center, dims, keepdim)


@decomposes(aten.std_mean.correction)
def std_mean(*args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance, center = var_mean(*args, **kwargs)
    return apply("sqrt", variance), center


decomposes(aten.var.correction)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
decomposes(aten.std.correction)(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@decomposes(aten.linalg_vector_norm.default)
def vector_norm(
    out: torch.Tensor,
    x: Value,
    order: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Value:
    dims, x = dims_of(x, dim), promote(x, out.dtype)
    folds = {1: "sum", math.inf: "max", -math.inf: "min"}
    if constant(order) != 2 and order not in folds:
        raise Unsupported(f"there is no rule for the norm of order {order}")
    if order == 2 and count(x, dims) != 1:
        return _shaped(apply("sqrt", reduce("sum", x * x, dims)), dims, keepdim)
    return reduce(folds.get(order, "sum"), apply("abs", x), dims, keepdim)


@decomposes(aten.logsumexp.default)
def logsumexp(out: torch.Tensor, x: Value, dim: Any, keepdim: bool = False) -> Value:
    dims, x = dims_of(x, dim), promote(x, out.dtype)
    largest = reduce("max", x, dims)
    shift = where(is_infinite(largest), 0, largest)
    total = reduce("sum", apply("exp", x - shift), dims)
    return _shaped(apply("log", total) + shift, dims, keepdim)
