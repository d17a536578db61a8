"""Keeping symbolic numbers within the range that an op accepts.

Eager raises on an int beyond 64 bits, and on a scalar that overflows the dtype it is converted to.
A fused kernel does not look. So a symbolic argument is guarded to be in range, and one that is not
becomes a constant, with which the real kernel is tried. One that the graph reads from a tensor is
checked when it is read.
"""

import functools
from typing import Any

import torch

from minidynamo.tensors import numbers, operators
from minidynamo.tensors.torch_private import schema_of

_SYMBOLIC_TYPES = {torch.SymInt, torch.SymFloat, numbers.SymInt, numbers.SymFloat}


def guard_ranges(env: Any, op: Any, args: Any, kwargs: Any) -> None:
    if env.unbacked:
        env.unbacked.check_arguments(op, args, kwargs)
    if _SYMBOLIC_TYPES.isdisjoint(map(type, (*args, *kwargs.values()))):
        return
    dtypes = {each.dtype for each in operators.tensors_in(args)}
    dtypes = {kwargs["dtype"]} if kwargs.get("dtype") else dtypes or {torch.get_default_dtype()}
    for name, number in operators.bind(op, args, kwargs).items():
        if type(number) not in _SYMBOLIC_TYPES:
            continue
        is_int = isinstance(number, torch.SymInt)
        limits = [_limits(each) for each in dtypes - {torch.bool} if name in _converted(op)]
        limits += [_limits(torch.int64)] if is_int else []
        if not limits:
            continue
        low, high = max(each.min for each in limits), min(each.max for each in limits)
        if name == "exponent" and is_int and not any(map(_is_inexact, dtypes)):
            low = 0
        if numbers.is_unbacked(number):
            env.unbacked.ranges.append((number, low, high))
        elif not low <= number <= high:
            numbers.specialize(number)


@functools.cache
def _converted(op: Any) -> set[str]:
    """The scalars of an op, but for an operand of arithmetic, which is cast without a check."""
    arguments = schema_of(op).arguments
    return {each.name for each in arguments if "number" in str(each.type)} - {"other"}


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _limits(dtype: torch.dtype) -> Any:
    return torch.finfo(dtype) if _is_inexact(dtype) else torch.iinfo(dtype)
