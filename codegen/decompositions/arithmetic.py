"""Arithmetic, comparisons, logic and the functions of the math library."""

import functools
import math
from typing import Any

import torch

from minidynamo.codegen.decompositions.rules import (
    Checked,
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
from minidynamo.codegen.values import Number, Unsupported, Value, apply, cast, number, where

# Ops that are one primitive of the same name.
for name in (
    *("neg", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot", "maximum", "minimum"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    elementwise(getattr(aten, name).default)(functools.partial(apply, name))

for name in ("and", "or", "xor"):
    packet = getattr(aten, f"bitwise_{name}")
    elementwise(packet.Tensor, packet.Scalar, numbers=2)(functools.partial(apply, name))

elementwise(aten.copysign.Tensor, aten.copysign.Scalar)(functools.partial(apply, "copysign"))
elementwise(aten.bitwise_not.default)(lambda x: ~x)
elementwise(aten.reciprocal.default)(lambda x: 1 / x)


@elementwise(aten.rsqrt.default)
def rsqrt(x: Value) -> Value:
    return 1 / apply("sqrt", x)


@elementwise(aten.abs.default)
def absolute(x: Value) -> Value:
    return x if x.dtype == torch.uint8 else apply("abs", x)


def to_whole(op: str, x: Value) -> Value:
    return apply(op, x) if x.dtype.is_floating_point else x


for name, op in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}.items():
    elementwise(getattr(aten, name).default)(functools.partial(to_whole, op))

elementwise(aten.frac.default)(lambda x: x - apply("trunc", x))


@elementwise(aten.sign.default, aten.sgn.default)
def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def scaled(x: Value, factor: Any) -> Value:
    return x if is_constant(factor, 1) else x * fitting(factor, x.dtype)


def _addends(out: torch.Tensor, x: Value, y: Any, alpha: Any) -> tuple[Value, Value]:
    if out.dtype in HALVES and out.device.type != "cpu":  # There, a number is not rounded first.
        return _factor(x, out), scaled(_factor(y, out), alpha)
    if not is_constant(alpha, 1):
        alpha = promote(fitting(alpha, out.dtype), out.dtype)
    return promote(x, out.dtype), scaled(promote(y, out.dtype), alpha)


@decomposes(aten.add.Tensor, aten.add.Scalar)
def add(out: torch.Tensor, x: Value, y: Any, alpha: Any = 1) -> Value:
    return apply("add", *_addends(out, x, y, alpha))


@decomposes(aten.sub.Tensor, aten.sub.Scalar)
def sub(out: torch.Tensor, x: Value, y: Any, alpha: Any = 1) -> Value:
    return apply("sub", *_addends(out, x, y, alpha))


@decomposes(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(out: torch.Tensor, x: Value, y: Any, alpha: Any = 1) -> Value:
    return sub(out, y, x, alpha)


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


@decomposes(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(out: torch.Tensor, x: Value, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return promote(x, out.dtype) / _factor(y, out)
    if out.dtype in HALVES:
        raise Unsupported("ATen rounds the steps of a 16-bit division in its own way")
    a, b = promote(x, out.dtype), promote(y, out.dtype)
    if out.dtype.is_floating_point:
        return apply("trunc", a / b) if rounding_mode == "trunc" else _floor_divide_floats(a, b)
    quotient, rest = _divide_integers(a, b)
    if rounding_mode == "floor":
        quotient = quotient - _points_away(rest, b).to(a.dtype)
    return _unless_by_zero(quotient, out, y, b)


@decomposes(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(out: torch.Tensor, x: Value, y: Any) -> Any:
    return div(out, x, y, rounding_mode="floor")


def _points_away(rest: Value, divisor: Value) -> Value:
    """Whether a remainder's sign is not the divisor's, so that C's division is not Python's."""
    return apply("ne", rest, 0) & ((rest < 0) ^ (divisor < 0))


def _floor_divide_floats(a: Value, b: Value) -> Value:
    """Python's `//`. It is not `floor(a / b)`, whose quotient may round up to a whole number."""
    rest = apply("fmod", a, b)
    quotient = (a - rest) / b - _points_away(rest, b).to(a.dtype)
    whole = apply("floor", quotient)
    whole = whole + (quotient - whole > 0.5).to(a.dtype)
    whole = where(apply("eq", quotient, 0), apply("copysign", 0, a / b), whole)
    return where(apply("eq", b, 0), a / b, whole)


def _divide_integers(a: Value, b: Value) -> tuple[Value, Value]:
    """C's quotient and remainder, without the divisors 0 and -1, on which a processor traps."""
    if isinstance(b, Number) and isinstance(b.value, int) and b.value not in (0, -1):
        return apply("quotient", a, b), apply("remainder", a, b)
    negates = apply("eq", b, -1) & number(b.dtype.is_signed, torch.bool)
    safe = where(negates | apply("eq", b, 0), 1, b)
    return where(negates, -a, apply("quotient", a, safe)), apply("remainder", a, safe)


def _unless_by_zero(result: Value, out: torch.Tensor, argument: Any, divisor: Value) -> Any:
    if isinstance(divisor, Number) and isinstance(divisor.value, int) and divisor.value != 0:
        return result
    given = argument.dtype if isinstance(argument, Value) else torch.int64
    if out.device.type != "cpu" or given.itemsize > out.dtype.itemsize:
        raise Unsupported("its divisor may be zero")
    return Checked(result, "check_divisor", argument=1)


def _modulo(like_python: bool, out: torch.Tensor, x: Value, y: Any) -> Any:
    a, b = promote(x, out.dtype), promote(y, out.dtype)
    is_float = out.dtype.is_floating_point
    if is_float and out.device.type == "cpu" and not (isinstance(y, int | float) and abs(y) >= 1):
        raise Unsupported("if the quotient overflows, ATen's result depends on the element's place")
    rest = apply("fmod", a, b) if is_float else _divide_integers(a, b)[1]
    if like_python:
        rest = where(_points_away(rest, b), rest + b, rest)
    return rest if is_float else _unless_by_zero(rest, out, y, b)


decomposes(aten.fmod.Tensor, aten.fmod.Scalar)(functools.partial(_modulo, False))
decomposes(aten.remainder.Tensor, aten.remainder.Scalar)(functools.partial(_modulo, True))


def _shift(op: str, x: Value, count: Any) -> Value:
    if not isinstance(count, int) or not 0 <= count < 8 * x.dtype.itemsize:
        raise Unsupported("its count may be negative, or wider than the dtype")
    return apply(op, x, count)


for name, packet in {"shift_left": aten.__lshift__, "shift_right": aten.__rshift__}.items():
    elementwise(packet.Scalar)(functools.partial(_shift, name))


@decomposes(aten.pow.Tensor_Scalar)
def power(out: torch.Tensor, base: Value, exponent: Any) -> Value:
    """ATen has formulas of its own for some exponents, and they differ from `pow` at -inf."""
    x, exponent = promote(base, out.dtype), constant(exponent)
    is_float = x.dtype.is_floating_point
    if is_constant(exponent, 0):
        return number(1, x.dtype)
    if is_float and out.dtype != torch.float16 and is_constant(exponent, 0.5):
        return apply("sqrt", x)
    if is_float and out.dtype != torch.float16 and is_constant(exponent, -0.5):
        return rsqrt(x)
    if is_float and (is_constant(exponent, -1) or is_constant(exponent, -2)):
        return 1 / _repeated_product(x, int(-exponent))
    if any(is_constant(exponent, count) for count in range(1, 9)):
        return _repeated_product(x, int(exponent))
    return apply("pow", x, promote(fitting(exponent, out.dtype), out.dtype))


def _repeated_product(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar, numbers=2)(functools.partial(apply, "pow"))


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


def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


@decomposes(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp_between(out: torch.Tensor, x: Value, low: Any = None, high: Any = None) -> Value:
    bounds = [b if b is None else promote(fitting(b, out.dtype), out.dtype) for b in (low, high)]
    return clamp(promote(x, out.dtype), *bounds)


@decomposes(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(out: torch.Tensor, x: Value, high: Any) -> Value:
    return clamp_between(out, x, None, high)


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

# The result is a bool, so `elementwise` turns the operands into bools.
for name in ("and", "or", "xor", "not"):
    elementwise(getattr(aten, f"logical_{name}").default)(functools.partial(apply, name))


def is_nan(x: Value) -> Value:
    return apply("ne", x, x)


def is_infinite(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return number(False, torch.bool)
    return apply("eq", apply("abs", x), math.inf)


def _has_sign_bit(x: Value) -> Value:
    return apply("signbit", x) if x.dtype.is_floating_point else x < 0


decomposes(aten.isnan.default)(lambda out, x: is_nan(promote(x, x.dtype)))
decomposes(aten.isinf.default)(lambda out, x: is_infinite(promote(x, x.dtype)))
decomposes(aten.signbit.default)(lambda out, x: _has_sign_bit(promote(x, x.dtype)))


@decomposes(aten.where.self)
def choose(out: torch.Tensor, condition: Value, x: Any, y: Any) -> Value:
    return where(condition.to(torch.bool), promote(x, out.dtype), promote(y, out.dtype))


@decomposes(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(out: torch.Tensor, x: Value, mask: Value, value: Any) -> Value:
    if isinstance(value, Value) and value.dtype != out.dtype:
        raise Unsupported("the value may overflow")
    return choose(out, mask, fitting(value, out.dtype), x)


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
