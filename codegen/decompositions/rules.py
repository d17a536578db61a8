"""The table of decompositions, and ATen's conventions for dtypes and dims that they share.

A rule is called as `rule(out, *args, **kwargs)`: `out` is the fake result, and the rest are the
op's arguments, with a lazy value for each tensor. What the rule returns is cast to the dtype of
`out` and broadcast to its shape. Numbers may be symbolic, so a rule never branches on one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from minidynamo.codegen.ops import arithmetic_type, type_name
from minidynamo.codegen.sizes import Size
from minidynamo.codegen.values import Unsupported, Value, cast
from minidynamo.plugins import Table
from minidynamo.tensors.numbers import SYMBOLIC

aten = torch.ops.aten

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: Table[Any, Callable[..., Any]] = Table("decompositions")
"""By ATen overload."""


@dataclass(frozen=True)
class Checked:
    """A result that is right unless ATen would have raised. Kernels cannot raise, so the wrapper
    first calls `check` on one argument of the op."""

    result: Any
    check: Callable[..., None]
    argument: int
    limits: tuple[Size, ...] = ()


def decomposes(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def elementwise(*ops: Any, numbers: int = 0, float16: bool = True) -> Callable[[Rule], Rule]:
    """Register a formula. Its tensors arrive promoted, and it does not get `out`.

    The first `numbers` arguments are promoted too if they are Python numbers, as in `x + 1`.
    Without `float16`, ATen keeps that dtype: it rounds each step, and so overflows where we do not.
    """

    def register(formula: Rule) -> Rule:
        def rule(out: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if out.dtype == torch.float16 and not float16:
                raise Unsupported("ATen rounds each of its steps to float16")
            promoted = [
                promote(arg, out.dtype) if isinstance(arg, Value) or place < numbers else arg
                for place, arg in enumerate(args)
            ]
            return formula(*promoted, **kwargs)

        decomposes(*ops)(rule)
        return formula

    return register


def promote(operand: Any, dtype: torch.dtype) -> Value:
    """Round to the common dtype of an op, then widen 16-bit floats for the arithmetic."""
    return cast(operand, dtype).to(arithmetic_type(dtype))


def widen(value: Value) -> Value:
    return value.to(arithmetic_type(value.dtype))


def widen_float(value: Value) -> Value:
    if not value.dtype.is_floating_point:
        raise Unsupported("it takes floats")
    return widen(value)


def common_type(*operands: Any) -> torch.dtype:
    def stand_in(operand: Any) -> Any:
        if isinstance(operand, Value):
            return torch.empty([0] * bool(operand.shape), dtype=operand.dtype, device="cpu")
        kinds = dict(zip(SYMBOLIC, (0, 0.0, False), strict=True))
        return kinds.get(type(operand), operand)

    return torch.result_type(*map(stand_in, operands))


def fitting(scalar: Any, dtype: torch.dtype) -> Any:
    """A `Scalar` argument, which makes ATen raise if it overflows `dtype`."""
    if isinstance(scalar, Value) or dtype == torch.bool:
        return scalar
    if isinstance(scalar, SYMBOLIC):
        is_whole = not isinstance(scalar, torch.SymFloat)
        fits = dtype in (torch.float32, torch.float64) or (dtype == torch.int64 and is_whole)
    elif isinstance(scalar, complex):
        fits = False
    elif dtype.is_floating_point:
        fits = not torch.finfo(dtype).max < abs(scalar) < float("inf")
    else:
        fits = torch.iinfo(dtype).min <= scalar <= torch.iinfo(dtype).max
    if not fits:
        raise Unsupported(f"a number may overflow {type_name(dtype)}")
    return scalar


def is_constant(scalar: Any, expected: float) -> bool:
    return isinstance(scalar, int | float) and scalar == expected


def constant(scalar: Any) -> Any:
    """An argument that a rule must know the value of."""
    if isinstance(scalar, (*SYMBOLIC, complex)):
        raise Unsupported("one of its options is not a real constant")
    return scalar


def dims_of(value: Value, dim: int | Sequence[int] | None) -> list[int]:
    """The dims that a `dim` argument names. None and [] name all, and a 0-d tensor has none."""
    rank = len(value.shape)
    if rank == 0 or dim is None or (isinstance(dim, Sequence) and not dim):
        return list(range(rank))
    return sorted(constant(each) % rank for each in (dim if isinstance(dim, Sequence) else [dim]))
