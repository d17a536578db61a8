"""The op table: every primitive, with its spelling in NumPy, C and Triton side by side.

A primitive never promotes: its operands have one dtype, and so has its result, except that a
comparison gives a bool and `where` takes one. 16-bit floats are only loaded, stored and cast.

Inductor spreads this over `OpOverrides`, `CppOverrides` and `TritonOverrides`.
"""

import math
from dataclasses import dataclass

import torch

from minidynamo.plugins import Table


@dataclass(frozen=True)
class Op:
    numpy: str
    """A function that takes the operands and `out=`. Those without `np.` are in `support/`."""

    c: str
    """An expression of the operands `{0}`, `{1}`, ... `{f}` is the suffix that says float32."""

    triton: str
    """Likewise. `extra` is `triton/triton_functions.py`."""

    numpy_cost: float = 0.07
    """Nanoseconds per float32 element on one core, in the first-level cache, by NumPy's loop."""

    aten_cost: float = 0.01
    """The same inside one of ATen's vectorized loops, where loads and stores are counted apart."""

    gives_bool: bool = False
    floats_only: bool = False

    @property
    def is_costly(self) -> bool:
        """Whether keeping a result in memory is cheaper than computing it twice."""
        return self.aten_cost >= 0.3


def _infix(numpy: str, sign: str) -> Op:
    return Op(numpy, f"{{0}} {sign} {{1}}", f"{{0}} {sign} {{1}}")


def _comparison(numpy: str, sign: str) -> Op:
    return Op(numpy, f"{{0}} {sign} {{1}}", f"{{0}} {sign} {{1}}", 0.08, gives_bool=True)


def _libm(name: str, numpy: str, numpy_cost: float, aten_cost: float, arity: int = 1) -> Op:
    """A function that has the same name in C's math library and in CUDA's libdevice."""
    operands = ", ".join(f"{{{position}}}" for position in range(arity))
    c, triton = f"{name}{{f}}({operands})", f"libdevice.{name}({operands})"
    return Op(numpy, c, triton, numpy_cost, aten_cost, floats_only=True)


OPS: Table[str, Op] = Table("primitives")
OPS |= {
    "add": _infix("np.add", "+"),
    "sub": _infix("np.subtract", "-"),
    "mul": _infix("np.multiply", "*"),
    # Triton's `/` is approximate in float32.
    "div": Op("np.divide", "{0} / {1}", "libdevice.div_rn({0}, {1})", 0.19, 0.1, floats_only=True),
    "neg": Op("negate", "-{0}", "extra.negate({0})"),
    "abs": Op("np.absolute", "ABS({0})", "tl.abs({0})"),
    # Both give NaN if either operand is NaN.
    "maximum": Op("np.maximum", "MAXIMUM({0}, {1})", "extra.maximum({0}, {1})", 0.1),
    "minimum": Op("np.minimum", "MINIMUM({0}, {1})", "extra.minimum({0}, {1})", 0.1),
    "where": Op("select", "{0} ? {1} : {2}", "tl.where({0}, {1}, {2})", 0.15, 0.1),
    "eq": _comparison("np.equal", "=="),
    "ne": _comparison("np.not_equal", "!="),
    "lt": _comparison("np.less", "<"),
    "le": _comparison("np.less_equal", "<="),
    "gt": _comparison("np.greater", ">"),
    "ge": _comparison("np.greater_equal", ">="),
    "and": _infix("np.bitwise_and", "&"),
    "or": _infix("np.bitwise_or", "|"),
    "xor": _infix("np.bitwise_xor", "^"),
    "not": Op("np.logical_not", "!{0}", "~{0}", 0.05),
    # On integers. The divisor is positive or below -1, and the count is less than the width.
    "quotient": Op("truncated_quotient", "{0} / {1}", "extra.quotient({0}, {1})", 8.0, 3.0),
    "remainder": Op("np.fmod", "{0} % {1}", "extra.remainder({0}, {1})", 5.0, 3.0),
    # The divisor is a positive constant.
    "floor_divide": Op(
        "np.floor_divide",
        "{0} / {1} - ({0} % {1} < 0)",
        "extra.quotient({0}, {1}) - (extra.remainder({0}, {1}) < 0)",
        0.5,
    ),
    "shift_left": Op("np.left_shift", "(uint64_t){0} << {1}", "{0} << {1}", 0.3),
    "shift_right": _infix("np.right_shift", ">>"),
    # On floats.
    "signbit": Op(
        "np.signbit", "copysign{f}(1, {0}) < 0", "libdevice.signbit({0}) != 0", gives_bool=True
    ),
    "sqrt": Op("np.sqrt", "sqrt{f}({0})", "libdevice.sqrt_rn({0})", 0.45, 0.45, floats_only=True),
    "floor": _libm("floor", "np.floor", 0.1, 0.02),
    "ceil": _libm("ceil", "np.ceil", 0.1, 0.02),
    "trunc": _libm("trunc", "np.trunc", 0.1, 0.02),
    "rint": _libm("rint", "np.rint", 0.1, 0.02),
    "copysign": _libm("copysign", "np.copysign", 0.8, 0.02, arity=2),
    "fmod": _libm("fmod", "np.fmod", 3.3, 1.5, arity=2),
    "exp": _libm("exp", "np.exp", 1.9, 1.0),
    "exp2": _libm("exp2", "np.exp2", 3.0, 0.7),
    "log": _libm("log", "np.log", 2.2, 1.4),
    "log2": _libm("log2", "np.log2", 3.5, 1.5),
    "log10": _libm("log10", "np.log10", 8.0, 1.5),
    "sin": _libm("sin", "np.sin", 2.2, 1.7),
    "cos": _libm("cos", "np.cos", 2.2, 1.7),
    "tan": _libm("tan", "np.tan", 12.0, 2.5),
    "asin": _libm("asin", "np.arcsin", 9.0, 2.0),
    "acos": _libm("acos", "np.arccos", 9.0, 2.0),
    "atan": _libm("atan", "np.arctan", 9.0, 2.0),
    "atan2": _libm("atan2", "np.arctan2", 20.0, 4.0, arity=2),
    "hypot": _libm("hypot", "np.hypot", 6.0, 2.0, arity=2),
    "sinh": _libm("sinh", "np.sinh", 15.0, 5.0),
    "cosh": _libm("cosh", "np.cosh", 10.0, 5.0),
    "tanh": _libm("tanh", "np.tanh", 3.2, 3.9),
    "asinh": _libm("asinh", "np.arcsinh", 18.0, 18.0),
    "acosh": _libm("acosh", "np.arccosh", 12.0, 12.0),
    "atanh": _libm("atanh", "np.arctanh", 18.0, 4.0),
    "pow": _libm("pow", "np.power", 8.3, 7.0, arity=2),
    "erf": _libm("erf", "erf", 15.0, 1.7),
    "erfc": _libm("erfc", "erfc", 15.0, 2.7),
    "log1p": _libm("log1p", "np.log1p", 10.0, 1.9),
    "expm1": _libm("expm1", "np.expm1", 10.0, 2.7),
}


@dataclass(frozen=True)
class Fold:
    """A way of reducing many numbers to one."""

    combine: str
    """The op that folds one more number in."""

    def identity(self, dtype: torch.dtype) -> int | float:
        if self.combine in ("add", "mul"):
            return int(self.combine == "mul")
        if dtype.is_floating_point:
            return -math.inf if self.combine == "maximum" else math.inf
        limits = torch.iinfo(dtype)
        return limits.min if self.combine == "maximum" else limits.max


FOLDS: Table[str, Fold] = Table("folds")
FOLDS |= {
    "sum": Fold("add"),
    "prod": Fold("mul"),
    "max": Fold("maximum"),
    "min": Fold("minimum"),
}


@dataclass(frozen=True)
class Type:
    numpy: str
    c: str
    triton: str


# NumPy has no bfloat16 and C has no portable 16-bit float, so there they travel as their bits.
TYPES: dict[torch.dtype, Type] = {
    torch.bool: Type("np.bool_", "bool", "tl.int1"),
    torch.uint8: Type("np.uint8", "uint8_t", "tl.uint8"),
    torch.int8: Type("np.int8", "int8_t", "tl.int8"),
    torch.int16: Type("np.int16", "int16_t", "tl.int16"),
    torch.int32: Type("np.int32", "int32_t", "tl.int32"),
    torch.int64: Type("np.int64", "int64_t", "tl.int64"),
    torch.float16: Type("np.float16", "uint16_t", "tl.float16"),
    torch.bfloat16: Type("np.uint16", "uint16_t", "tl.bfloat16"),
    torch.float32: Type("np.float32", "float", "tl.float32"),
    torch.float64: Type("np.float64", "double", "tl.float64"),
}

HALVES = (torch.float16, torch.bfloat16)


def arithmetic_type(dtype: torch.dtype) -> torch.dtype:
    """The dtype that ATen computes in, for tensors of `dtype` (its `opmath_t`)."""
    return torch.float32 if dtype in HALVES else dtype


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
