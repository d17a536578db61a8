"""What NumPy's functions compute, as lazy values: `decompositions/` for arrays.

A rule is called with the dtype that NumPy gave the result, and then the user's arguments. An array
or a NumPy scalar arrives as a `Value`, and a Python number as itself or as a `Weak`. A call that
does not fit the signature of its rule, with the annotations `Value` and `int`, stays a NumPy call.
So does one that the rule refuses.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from minidynamo.arrays.functions import IN_PLACE
from minidynamo.codegen import values
from minidynamo.codegen.decompositions import arithmetic
from minidynamo.codegen.decompositions.arithmetic import clamp, is_nan, to_whole
from minidynamo.codegen.decompositions.movement import MAX_PIECES
from minidynamo.codegen.decompositions.reductions import count, extreme_and_place, mean, shaped
from minidynamo.codegen.decompositions.rules import widen_float
from minidynamo.codegen.ops import HALVES, TYPES, type_name
from minidynamo.codegen.sizes import hint
from minidynamo.codegen.values import Number, Unsupported, Value, apply, narrow, reduce, where

NUMPY_TYPES = {dtype: np.dtype(type_name(dtype)) for dtype in TYPES if dtype not in HALVES}
_KERNEL_TYPES = {theirs.type: ours for ours, theirs in NUMPY_TYPES.items()}

FORMULAS: dict[np.ufunc, Callable[..., Value]] = {}
"""Of ufuncs. The operands arrive in the dtypes of the loop that NumPy would choose."""

RULES: dict[Any, Callable[..., Value]] = {}
"""Of other functions, and of methods by their names."""


def _registering(table: dict[Any, Any], *keys: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


formula, rule = functools.partial(_registering, FORMULAS), functools.partial(_registering, RULES)


@dataclass(frozen=True)
class Weak:
    """A Python number that changes between calls. It takes the dtype of what it meets."""

    kind: type
    as_dtype: Callable[[torch.dtype], Value]


def kernel_type(dtype: np.dtype) -> torch.dtype:
    """By the scalar type, since `long long` equals `long` as a dtype, and a kernel makes one."""
    if dtype.type not in _KERNEL_TYPES:
        raise Unsupported(f"kernels on arrays have no {dtype.type.__name__}")
    return _KERNEL_TYPES[dtype.type]


def convert(operand: Any, dtype: torch.dtype) -> Value:
    """NumPy's cast. It refuses a Python number that NumPy would warn about, or compare exactly."""
    if isinstance(operand, Weak):
        return operand.as_dtype(dtype)
    if isinstance(operand, Number):
        operand = operand.value
    if isinstance(operand, Value):
        if operand.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
            operand = operand.to(torch.int32)  # NumPy warns only beyond this range.
        return operand.to(dtype)
    if type(operand) not in (bool, int, float):
        raise Unsupported(f"it takes a {type(operand).__name__}")
    try:
        with np.errstate(all="raise"):
            return Number((), dtype, NUMPY_TYPES[dtype].type(operand).item())
    except (ArithmeticError, ValueError):
        raise Unsupported(f"{operand} is not a value of {type_name(dtype)}") from None


def call_rule(rule: Callable[..., Value], *args: Any, **kwargs: Any) -> Value:
    signature = inspect.signature(rule)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        raise Unsupported("kernels do not cover these arguments") from None
    for name, value in given.items():
        wanted = signature.parameters[name].annotation
        if wanted in (Value, int) and not isinstance(value, wanted):
            raise Unsupported(f"its argument {name} is a {type(value).__name__}")
    return rule(*args, **kwargs)


# Ufuncs

OPERATORS: dict[Any, np.ufunc] = {abs: np.absolute, pow: np.power}
for _name, _ufunc in {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}.items():
    OPERATORS[getattr(operator, f"__{_name}__")] = _ufunc
OPERATORS |= {update: OPERATORS[plain] for plain, update in IN_PLACE.items() if plain in OPERATORS}


def ufunc_of(target: Any) -> np.ufunc | None:
    return target if isinstance(target, np.ufunc) else OPERATORS.get(target)


def call_ufunc(ufunc: np.ufunc, operands: Sequence[Any], dtype: Any = None) -> Value:
    if ufunc not in FORMULAS:
        raise Unsupported("it has no decomposition into loops")
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
    options: Any = {} if dtype is None else {"signature": signature, "casting": "unsafe"}
    *loop, result = ufunc.resolve_dtypes((*map(_type_of, operands), None), **options)
    converted = map(convert, operands, map(kernel_type, loop))
    return FORMULAS[ufunc](*converted).to(kernel_type(result))


def _type_of(operand: Any) -> Any:
    if isinstance(operand, Value):
        return NUMPY_TYPES[operand.dtype]
    kind = operand.kind if isinstance(operand, Weak) else type(operand)
    if kind not in (bool, int, float):
        raise Unsupported(f"it takes a {kind.__name__}")
    return np.dtype(bool) if kind is bool else kind


def _on_truths(op: str, *operands: Value) -> Value:
    return apply(op, *(operand.to(torch.bool) for operand in operands))


for _name in (
    *("add", "maximum", "minimum", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "copysign", "signbit", "rint", "fmod"),
):
    formula(getattr(np, _name))(functools.partial(apply, _name))
for _name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"):
    formula(getattr(np, f"arc{_name}"))(functools.partial(apply, f"a{_name}"))
for _name in ("sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor"):
    formula(OPERATORS[getattr(operator, f"__{_name}__")])(functools.partial(apply, _name))
for _name in ("and", "or", "xor", "not"):
    formula(getattr(np, f"logical_{_name}"))(functools.partial(_on_truths, _name))
for _name in ("floor", "ceil", "trunc"):
    formula(getattr(np, _name))(functools.partial(to_whole, _name))

formula(np.isnan)(is_nan)
formula(np.divide)(operator.truediv)
formula(np.invert)(operator.invert)
formula(np.positive, np.conjugate)(lambda x: x)
formula(np.square)(lambda x: x * x)
formula(np.reciprocal)(lambda x: 1 / x)
formula(np.radians, np.deg2rad)(lambda x: x * (math.pi / 180))
formula(np.degrees, np.rad2deg)(lambda x: x * (180 / math.pi))


@formula(np.absolute, np.fabs)
def absolute(x: Value) -> Value:
    return x if x.dtype in (torch.bool, torch.uint8) else apply("abs", x)


formula(np.isinf)(lambda x: apply("eq", absolute(widen_float(x)), math.inf))
formula(np.isfinite)(lambda x: ~(is_nan(x) | FORMULAS[np.isinf](x)))
formula(np.fmax)(lambda a, b: where(is_nan(a), b, where(is_nan(b), a, apply("maximum", a, b))))
formula(np.fmin)(lambda a, b: where(is_nan(a), b, where(is_nan(b), a, apply("minimum", a, b))))


@formula(np.sign)
def sign(x: Value) -> Value:
    result = arithmetic.sign(x)
    return where(is_nan(x), x, result) if x.dtype.is_floating_point else result


def _constant(x: Value, least: int, greatest: float = math.inf) -> Value:
    """Other numbers make NumPy warn or raise, or mean something else in C."""
    if not (isinstance(x, Number) and isinstance(x.value, int) and least <= x.value <= greatest):
        raise Unsupported(f"the rule is for a constant integer from {least} to {greatest}")
    return x


def _shift(op: str, a: Value, b: Value) -> Value:
    return apply(op, a, _constant(b, 0, 8 * a.dtype.itemsize - 1))


formula(np.floor_divide)(lambda a, b: apply("floor_divide", a, _constant(b, 1)))
formula(np.left_shift)(functools.partial(_shift, "shift_left"))
formula(np.right_shift)(functools.partial(_shift, "shift_right"))


@formula(np.remainder)
def remainder(a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        return a - apply("floor_divide", a, _constant(b, 1)) * b
    rest = apply("fmod", a, b)
    moved = where((rest < 0) ^ (b < 0), rest + b, rest)
    return where(apply("eq", rest, 0), apply("copysign", 0, b), moved)


@formula(np.power)
def power(x: Value, exponent: Value) -> Value:
    known: Any = exponent.value if isinstance(exponent, Number) else None
    if known in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(known))
    if known == -1:
        return 1 / x
    if known == 0.5 or (known is None and math.prod(exponent.shape) == 1):
        # It shows at -inf, and depends on NumPy's version and on how the power is spelled.
        raise Unsupported("NumPy may or may not take a square root for it")
    return apply("pow", x, exponent)


# Other functions and methods


@rule("astype", "copy", np.copy)
def astype(
    result: torch.dtype, x: Any, dtype: Any = None, *, order: Any = "", copy: Any = 1
) -> Value:
    return convert(x, result)


@rule(np.where)
def choose(result: torch.dtype, condition: Any, x: Any, y: Any) -> Value:
    return where(convert(condition, torch.bool), convert(x, result), convert(y, result))


@rule(np.clip, "clip")
def clip(
    result: torch.dtype, x: Value, a_min: Any = None, a_max: Any = None, **named: Any
) -> Value:
    a_min, a_max = named.pop("min", a_min), named.pop("max", a_max)
    if named:
        raise Unsupported("kernels do not cover these arguments")
    bounds = (each if each is None else convert(each, result) for each in (a_min, a_max))
    return clamp(convert(x, result), *bounds)


rule(np.round, np.around, "round")(lambda result, x: to_whole("rint", convert(x, result)))


@rule(np.outer)
def outer(result: torch.dtype, a: Value, b: Value) -> Value:
    if len(a.shape) != 1 or len(b.shape) != 1:
        raise Unsupported("the rule is for vectors")
    return values.unsqueeze(a.to(result), 1) * b.to(result)


@rule("outer")
def ufunc_outer(result: torch.dtype, ufunc: np.ufunc, a: Value, b: Value) -> Value:
    for _ in b.shape:
        a = values.unsqueeze(a, len(a.shape))
    return call_ufunc(ufunc, [a, b])


PRODUCTS = (operator.matmul, np.matmul, np.dot, "dot")


@rule(*PRODUCTS)
def product_with_vector(result: torch.dtype, a: Value, b: Value) -> Value:
    if sorted([len(a.shape), len(b.shape)]) not in ([1, 1], [1, 2]) or not result.is_floating_point:
        raise Unsupported("the rule is for floats, and for a vector with a vector or a matrix")
    dim = len(a.shape) - 1
    a = values.unsqueeze(a, 1) if len(b.shape) == 2 else a
    return shaped(reduce("sum", a.to(result) * b.to(result), [dim]), [dim], False)


def _axes(x: Value, axis: Any) -> list[int]:
    axes = range(len(x.shape)) if axis is None else axis if isinstance(axis, tuple) else [axis]
    if not x.shape or not all(type(each) is int for each in axes):
        raise Unsupported("its axes are not constants")
    return [each % len(x.shape) for each in axes]


@rule(np.diff)
def difference(result: torch.dtype, x: Value, *, axis: int = -1) -> Value:
    (dim,) = _axes(x, axis)
    later, earlier = (narrow(x, dim, start, x.shape[dim] - 1) for start in (1, 0))
    return apply("ne" if result == torch.bool else "sub", later, earlier)


@rule(np.roll)
def roll(result: torch.dtype, x: Value, shift: Any, axis: Any = None) -> Value:
    dims, shifts = _axes(x, axis), shift if isinstance(shift, tuple) else (shift,)
    is_flattened = axis is None and len(dims) > 1
    if len(dims) != len(shifts) or is_flattened or {*map(type, shifts)} != {int}:
        raise Unsupported("the rule is for one constant shift along each axis")
    for dim, places in zip(dims, shifts, strict=True):
        size, cut = x.shape[dim], -places % x.shape[dim]
        x = values.concat([narrow(x, dim, cut, size - cut), narrow(x, dim, 0, cut)], dim)
    return x


def _pieces(pieces: Any, dtype: torch.dtype) -> list[Value]:
    is_short = not isinstance(pieces, Value) and len(pieces) <= MAX_PIECES
    if not (is_short and all(isinstance(each, Value) for each in pieces)):
        raise Unsupported(f"the rule is for a list of up to {MAX_PIECES} arrays")
    return [each.to(dtype) for each in pieces]


@rule(np.concatenate)
def concatenate(result: torch.dtype, pieces: Any, axis: int = 0) -> Value:
    return values.concat(_pieces(pieces, result), *_axes(pieces[0], axis))


@rule(np.stack)
def stack(result: torch.dtype, pieces: Any, axis: int = 0) -> Value:
    pieces = _pieces(pieces, result)
    dim = axis % (len(pieces[0].shape) + 1)
    return values.concat([values.unsqueeze(each, dim) for each in pieces], dim)


# Reductions


def reduction(names: str, reducer: Callable[..., Value]) -> None:
    """Register a function of the result's dtype, a value and its axes, which keeps those axes."""

    def reduced(
        result: torch.dtype, x: Value, axis: Any = None, *, keepdims: int = 0, **options: Any
    ) -> Value:
        dims, dtype = _axes(x, axis), options.pop("dtype", None)
        if dtype is not None and x.dtype.is_floating_point > result.is_floating_point:
            raise Unsupported("it rounds floats to integers on the way")
        return shaped(call_rule(reducer, result, x, dims, **options), dims, bool(keepdims))

    for name in names.split():
        RULES[name] = RULES[getattr(np, name)] = reduced


def _fold(op: str, result: torch.dtype, x: Value, dims: list[int]) -> Value:
    if result == torch.bool:
        return reduce("max" if op == "sum" else op, x.to(result).to(torch.uint8), dims).to(result)
    return reduce(op, x.to(result), dims)


def variance(result: torch.dtype, x: Value, dims: list[int], ddof: int = 0) -> Value:
    if ddof >= hint(count(x, dims)):
        raise Unsupported("NumPy may warn that there are too few elements")
    if x.dtype.is_floating_point and x.dtype != result:
        raise Unsupported("NumPy computes its steps in different dtypes")
    deviation = x.to(result) - mean(x.to(result), dims)
    return reduce("sum", deviation * deviation, dims) / (count(x, dims) - ddof)


reduction("sum", functools.partial(_fold, "sum"))
reduction("max amax any", functools.partial(_fold, "max"))
reduction("min amin all", functools.partial(_fold, "min"))
reduction("mean", lambda result, x, dims: mean(x.to(result), dims))
reduction("var", variance)
reduction("std", lambda *args, **options: apply("sqrt", call_rule(variance, *args, **options)))
reduction("argmax", lambda _, x, dims: extreme_and_place("max", None, x, dims, keepdim=True)[1])
reduction("argmin", lambda _, x, dims: extreme_and_place("min", None, x, dims, keepdim=True)[1])


@rule(np.linalg.norm)
def norm(result: torch.dtype, x: Value, *, axis: Any = None, keepdims: int = 0) -> Value:
    x = x.to(result)
    return apply("sqrt", RULES[np.sum](result, x * x, axis, keepdims=keepdims))
