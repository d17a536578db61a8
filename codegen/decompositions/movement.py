"""Ops that make, copy or rearrange elements without computing on them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from minidynamo.codegen.decompositions.rules import aten, constant, decomposes, fitting
from minidynamo.codegen.values import Unsupported, Value, cast, concat

MAX_PIECES = 8
"""Each piece of a concatenation is a loop of its own, so long lists are left to ATen."""


@decomposes(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
def clone(out: torch.Tensor, x: Value, **options: Any) -> Value:
    if options.get("pin_memory"):
        raise Unsupported("it pins memory")
    return x


@decomposes(aten.copy.default)
def copy(out: torch.Tensor, destination: Value, source: Value, non_blocking: bool = False) -> Value:
    return source


def _filled(value: Any, out: torch.Tensor, *args: Any, **options: Any) -> Value:
    return clone(out, cast(fitting(value, out.dtype), out.dtype), **options)


def _filled_with_last(out: torch.Tensor, *args: Any, **options: Any) -> Value:
    if isinstance(args[-1], Value) and args[-1].dtype != out.dtype:
        raise Unsupported("the value may overflow")
    return _filled(args[-1], out, **options)


decomposes(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)(
    functools.partial(_filled, 0)
)
decomposes(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(
    functools.partial(_filled, 1)
)
decomposes(aten.full.default, aten.full_like.default, aten.new_full.default)(_filled_with_last)
decomposes(aten.fill.Scalar, aten.fill.Tensor, aten.scalar_tensor.default)(_filled_with_last)


@decomposes(aten.cat.default)
def cat(out: torch.Tensor, pieces: Sequence[Value], dim: int = 0) -> Value:
    if len(pieces) > MAX_PIECES or any(len(piece.shape) != out.dim() for piece in pieces):
        raise Unsupported(f"the rule is for up to {MAX_PIECES} pieces of one rank")
    return concat([piece.to(out.dtype) for piece in pieces], constant(dim) % out.dim())
