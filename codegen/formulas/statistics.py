"""Variances, norms, `logsumexp`, `any` and `all`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from minidynamo.codegen.decompositions.arithmetic import clamp, is_nan
from minidynamo.codegen.decompositions.reductions import count, fold, mean, shaped
from minidynamo.codegen.decompositions.rules import (
    aten,
    constant,
    decomposes,
    dims_of,
    promote,
    widen_float,
)
from minidynamo.codegen.formulas.pointwise import is_infinite
from minidynamo.codegen.values import Unsupported, Value, apply, number, reduce, where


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
    return shaped(variance, dims, keepdim), shaped(center, dims, keepdim)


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
        return shaped(apply("sqrt", reduce("sum", x * x, dims)), dims, keepdim)
    return reduce(folds.get(order, "sum"), apply("abs", x), dims, keepdim)


@decomposes(aten.logsumexp.default)
def logsumexp(out: torch.Tensor, x: Value, dim: Any, keepdim: bool = False) -> Value:
    dims, x = dims_of(x, dim), promote(x, out.dtype)
    largest = reduce("max", x, dims)
    shift = where(is_infinite(largest), 0, largest)
    total = reduce("sum", apply("exp", x - shift), dims)
    return shaped(apply("log", total) + shift, dims, keepdim)


def _quantify(
    op: str, out: torch.Tensor, x: Value, dim: Any = None, keepdim: bool = False
) -> Value:
    truth = x.to(torch.bool)
    return truth if dim in ([], ()) else fold(op, out, truth, dim, keepdim)


decomposes(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_quantify, "max"))
decomposes(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_quantify, "min"))
