"""Arithmetic, comparisons, logic and the functions of the math library."""

import functools
from typing import Any

import torch

from minidynamo.codegen.decompositions.rules import (
    aten,
    common_type,
    constant,
    decomposes,
    elementwise,
    fitting,
    is_constant,
    promote,
)
from minidynamo.codegen.ops import HALVES, arithmetic_type
from minidynamo.codegen.values import Value, apply, cast, number, where

# Ops that are one primitive of the same name.
for name in (
    *("neg", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot", "maximum", "minimum"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    elementwise(getattr(aten, name).default)(functools.partial(apply, name))

for name in ("and", "or", "xor"):
    packet = getattr(aten, f"bitwise_{name}")
    elementwise(packet.Tensor, packet.Scalar, numbers=2)(functools.partial(apply, name))

elementwise(aten.bitwise_not.default)(lambda x: ~x)
elementwise(aten.reciprocal.default)(lambda x: 1 / x)


@elementwise(aten.rsqrt.default)
def rsqrt(x: Value) -> Value:
    return 1 / apply("sqrt", x)


@elementwise(aten.log10.default)
def log10(x: Value) -> Value:
    """Some libraries miss powers of ten in float32, and `floor(log10(x))` counts digits."""
    return cast(apply("log10", cast(x, torch.float64)), x.dtype)


@elementwise(aten.abs.default)
def absolute(x: Value) -> Value:
    return x if x.dtype == torch.uint8 else apply("abs", x)


def to_whole(op: str, x: Value) -> Value:
    return apply(op, x) if x.dtype.is_floating_point else x


for name, op in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}.items():
    elementwise(getattr(aten, name).default)(functools.partial(to_whole, op))


@elementwise(aten.sign.default, aten.sgn.default)
def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def scaled(x: Value, factor: Any) -> Value:
    return x if is_constant(factor, 1) else x * fitting(factor, x.dtype)


@decomposes(aten.add.Tensor, aten.add.Scalar)
def add(out: torch.Tensor, x: Value, y: Any, alpha: Any = 1, op: str = "add") -> Value:
    if out.dtype in HALVES and out.device.type != "cpu":  # There, a number is not rounded first.
        return apply(op, _factor(x, out), scaled(_factor(y, out), alpha))
    if not is_constant(alpha, 1):
        alpha = promote(fitting(alpha, out.dtype), out.dtype)
    return apply(op, promote(x, out.dtype), scaled(promote(y, out.dtype), alpha))


sub = decomposes(aten.sub.Tensor, aten.sub.Scalar)(functools.partial(add, op="sub"))
decomposes(aten.rsub.Tensor, aten.rsub.Scalar)(lambda out, x, y, alpha=1: sub(out, y, x, alpha))


def _factor(operand: Any, out: torch.Tensor) -> Value:
    """`*` and `/` read a number in float32, without rounding it to 16 bits. On the CPU, they read
    a tensor of one element in that way too."""
    is_tensor = isinstance(operand, Value)
    if is_tensor and (out.device.type != "cpu" or any(size != 1 for size in operand.shape)):
        return promote(operand, out.dtype)
    return cast(operand, arithmetic_type(out.dtype))


@decomposes(aten.mul.Tensor, aten.mul.Scalar)
def mul(out: torch.Tensor, x: Value, y: Any) -> Value:
    return promote(x, out.dtype) * _factor(y, out)


@decomposes(aten.div.Tensor, aten.div.Scalar)
def div(out: torch.Tensor, x: Value, y: Any) -> Value:
    return promote(x, out.dtype) / _factor(y, out)


@decomposes(aten.pow.Tensor_Scalar)
def power(out: torch.Tensor, base: Value, exponent: Any) -> Value:
    """ATen has formulas of its own for some exponents, and they differ from `pow` at -inf."""
    x, exponent = promote(base, out.dtype), constant(exponent)
    is_float = x.dtype.is_floating_point
    if exponent == 0:
        return number(1, x.dtype)
    if is_float and out.dtype != torch.float16 and exponent in (0.5, -0.5):
        return apply("sqrt", x) if exponent > 0 else rsqrt(x)
    if is_float and exponent in (-1, -2):
        return 1 / _repeated_product(x, int(-exponent))
    if exponent in range(1, 9):
        return _repeated_product(x, int(exponent))
    return apply("pow", x, promote(fitting(exponent, out.dtype), out.dtype))


def _repeated_product(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, numbers=2)(functools.partial(apply, "pow"))


def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


@decomposes(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp_between(out: torch.Tensor, x: Value, low: Any = None, high: Any = None) -> Value:
    bounds = [b if b is None else promote(fitting(b, out.dtype), out.dtype) for b in (low, high)]
    return clamp(promote(x, out.dtype), *bounds)


@decomposes(aten.relu.default)
def relu(out: torch.Tensor, x: Value) -> Value:
    """Of -0.0 it gives -0.0 on the CPU, and 0.0 on a GPU."""
    x = promote(x, out.dtype)
    return apply("maximum", 0, x) if out.device.type == "cpu" else apply("maximum", x, 0)


@elementwise(aten.sigmoid.default)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


def _compare(op: str, out: torch.Tensor, x: Value, y: Any) -> Value:
    dtype = common_type(x, y)
    return apply(op, promote(x, dtype), promote(y, dtype))


for name in ("eq", "ne", "lt", "le", "gt", "ge"):
    packet = getattr(aten, name)
    decomposes(packet.Tensor, packet.Scalar)(functools.partial(_compare, name))


def is_nan(x: Value) -> Value:
    return apply("ne", x, x)


@decomposes(aten.where.self)
def choose(out: torch.Tensor, condition: Value, x: Any, y: Any) -> Value:
    return where(condition.to(torch.bool), promote(x, out.dtype), promote(y, out.dtype))
