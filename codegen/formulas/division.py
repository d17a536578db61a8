"""Divisions that round, remainders, and shifts."""

import functools
from typing import Any

import torch

from minidynamo.codegen.decompositions.arithmetic import div
from minidynamo.codegen.decompositions.rules import Checked, aten, decomposes, elementwise, promote
from minidynamo.codegen.ops import HALVES
from minidynamo.codegen.values import Number, Unsupported, Value, apply, number, where


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def rounded_div(out: torch.Tensor, x: Value, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return div(out, x, y)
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
    return rounded_div(out, x, y, rounding_mode="floor")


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


def check_divisor(divisor: torch.Tensor | int) -> None:
    if not (divisor.all() if isinstance(divisor, torch.Tensor) else divisor):
        raise RuntimeError("ZeroDivisionError")


def _unless_by_zero(result: Value, out: torch.Tensor, argument: Any, divisor: Value) -> Any:
    if isinstance(divisor, Number) and isinstance(divisor.value, int) and divisor.value != 0:
        return result
    given = argument.dtype if isinstance(argument, Value) else torch.int64
    if out.device.type != "cpu" or given.itemsize > out.dtype.itemsize:
        raise Unsupported("its divisor may be zero")
    return Checked(result, check_divisor, argument=1)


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
