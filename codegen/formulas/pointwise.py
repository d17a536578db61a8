"""The fused steps of optimizers, masks and logic, and the ops on infinities and signs."""

import functools
import math
from typing import Any

import torch

from minidynamo.codegen.decompositions.arithmetic import choose, clamp_between, is_nan, scaled
from minidynamo.codegen.decompositions.rules import (
    aten,
    constant,
    decomposes,
    elementwise,
    fitting,
    promote,
)
from minidynamo.codegen.values import Unsupported, Value, apply, cast, number, unsqueeze, where
from minidynamo.tensors.effects import is_masked_fill


@elementwise(aten.addcmul.default)
def addcmul(x: Value, a: Value, b: Value, *, value: Any = 1) -> Value:
    return x + scaled(a, value) * b


@elementwise(aten.addcdiv.default)
def addcdiv(x: Value, a: Value, b: Value, *, value: Any = 1) -> Value:
    return x + scaled(a, value) / b


@elementwise(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(start: Value, end: Value, weight: Any) -> Value:
    """From the nearer end, so that the weights 0 and 1 are exact."""
    span = end - start
    if isinstance(weight, int | float):
        return start + span * weight if abs(weight) < 0.5 else end - span * (1 - weight)
    weight = cast(weight, start.dtype)
    return where(apply("abs", weight) < 0.5, start + span * weight, end - span * (1 - weight))


def is_infinite(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return number(False, torch.bool)
    return apply("eq", apply("abs", x), math.inf)


def _has_sign_bit(x: Value) -> Value:
    return apply("signbit", x) if x.dtype.is_floating_point else x < 0


decomposes(aten.isinf.default)(lambda out, x: is_infinite(promote(x, x.dtype)))
decomposes(aten.signbit.default)(lambda out, x: _has_sign_bit(promote(x, x.dtype)))


@decomposes(aten.nan_to_num.default)
def nan_to_num(
    out: torch.Tensor, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Value:
    if not out.dtype.is_floating_point:
        return x
    x, largest = promote(x, out.dtype), torch.finfo(out.dtype).max
    result = where(is_nan(x), 0 if constant(nan) is None else nan, x)
    result = where(apply("eq", x, math.inf), largest if posinf is None else posinf, result)
    return where(apply("eq", x, -math.inf), -largest if neginf is None else neginf, result)


@decomposes(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(out: torch.Tensor, x: Value, mask: Value, value: Any) -> Value:
    if isinstance(value, Value) and value.dtype != out.dtype:
        raise Unsupported("the value may overflow")
    return choose(out, mask, fitting(value, out.dtype), x)


@decomposes(aten.index_put.default)
def index_put(
    out: torch.Tensor, x: Value, indices: list[Any], values: Value, accumulate: bool = False
) -> Value:
    if accumulate or not is_masked_fill(indices, values):
        raise Unsupported("the rule is for `x[mask] = number`")
    (mask,) = indices
    while len(mask.shape) < len(x.shape):
        mask = unsqueeze(mask, len(mask.shape))
    return masked_fill(out, x, mask, values)


@decomposes(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(out: torch.Tensor, x: Value, high: Any) -> Value:
    return clamp_between(out, x, None, high)


# The result is a bool, so `elementwise` turns the operands into bools.
for name in ("and", "or", "xor", "not"):
    elementwise(getattr(aten, f"logical_{name}").default)(functools.partial(apply, name))

elementwise(aten.copysign.Tensor, aten.copysign.Scalar)(functools.partial(apply, "copysign"))
elementwise(aten.frac.default)(lambda x: x - apply("trunc", x))
decomposes(aten.isnan.default)(lambda out, x: is_nan(promote(x, x.dtype)))
