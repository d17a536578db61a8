"""Softmax and the normalization layers. Each becomes several passes over one row."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from minidynamo.codegen.decompositions.arithmetic import rsqrt
from minidynamo.codegen.decompositions.reductions import mean
from minidynamo.codegen.decompositions.rules import aten, decomposes, dims_of, widen_float
from minidynamo.codegen.sizes import Shape, contiguous_strides, divide, size_of
from minidynamo.codegen.values import (
    Unsupported,
    Value,
    View,
    apply,
    expand,
    reduce,
    squeeze,
    unsqueeze,
    where,
)
from minidynamo.nn.decompositions.activations import exp


@decomposes(aten._softmax.default)
def softmax(out: torch.Tensor, x: Value, dim: int, half_to_float: bool = False) -> Value:
    dims, x = dims_of(x, dim), widen_float(x)
    weights = exp(x - reduce("max", x, dims))
    return weights * (1 / reduce("sum", weights, dims))


@decomposes(aten._safe_softmax.default)
def safe_softmax(out: torch.Tensor, x: Value, dim: int, dtype: Any = None) -> Value:
    """Attention's softmax: a row that is masked throughout gives zeros, not NaN."""
    dims, x = dims_of(x, dim), widen_float(x.to(out.dtype))
    largest = reduce("max", x, dims)
    masked = apply("eq", largest, -math.inf)
    weights = exp(x - where(masked, 0, largest))
    return weights * where(masked, 0, 1 / reduce("sum", weights, dims))


@decomposes(aten._softmax_backward_data.default)
def softmax_backward(out: torch.Tensor, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad, y = widen_float(grad), widen_float(y)
    return y * (grad - reduce("sum", grad * y, dims_of(y, dim)))


@decomposes(aten._log_softmax.default)
def log_softmax(out: torch.Tensor, x: Value, dim: int, half_to_float: bool) -> Value:
    dims, x = dims_of(x, dim), widen_float(x)
    shifted = x - reduce("max", x, dims)
    return shifted - apply("log", reduce("sum", exp(shifted), dims))


@decomposes(aten._log_softmax_backward_data.default)
def log_softmax_backward(out: torch.Tensor, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    grad, y = widen_float(grad), widen_float(y)
    return grad - exp(y) * reduce("sum", grad, dims_of(y, dim))


def _normalize(x: Value, dims: Sequence[int], epsilon: Any) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1, its mean, and the reciprocal of its deviation.

    In a row of nearly equal numbers, `scale` would magnify the rounding error of the mean. So the
    pass that sums the squares also measures that error.
    """
    estimate = mean(x, dims)
    deviation = x - estimate
    error = mean(deviation, dims)
    squares = mean(deviation * deviation, dims)
    overflows = apply("eq", squares, math.inf)  # Then ATen gives zeros.
    variance = where(overflows, squares, apply("maximum", squares - error * error, 0))
    center, scale = estimate + error, rsqrt(variance + epsilon)
    return (x - where(overflows, 0, center)) * scale, center, scale


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _last_dims(x: Value, count: int) -> range:
    return range(len(x.shape) - count, len(x.shape))


@decomposes(aten.native_layer_norm.default)
def layer_norm(
    out: Any, x: Value, row: Sequence[int], weight: Value | None, bias: Value | None, epsilon: Any
) -> tuple[Value, ...]:
    normalized, center, scale = _normalize(widen_float(x), _last_dims(x, len(row)), epsilon)
    return _affine(normalized, weight, bias), center, scale


@decomposes(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    out: Any,
    grad: Value,
    x: Value,
    row: Sequence[int],
    center: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> tuple[Value, ...]:
    grad, x = widen_float(grad), widen_float(x)
    inner, outer = _last_dims(x, len(row)), range(len(x.shape) - len(row))
    normalized = (x - center.to(x.dtype)) * scale.to(x.dtype)
    weighted = _affine(grad, weight, None)
    along = normalized * mean(weighted * normalized, inner)
    return (
        (weighted - mean(weighted, inner) - along) * scale.to(x.dtype),
        squeeze(reduce("sum", grad * normalized, outer), outer),
        squeeze(reduce("sum", grad, outer), outer),
    )


def _per_channel(vector: Value | None, like: Value) -> Any:
    """Line a vector up with dim 1."""
    if vector is None:
        return None
    for _ in like.shape[2:]:
        vector = unsqueeze(vector, 1)
    return vector.to(like.dtype)


def reshape(value: Value, shape: Shape) -> Value:
    base = expand(value, value.shape)
    return View(shape, value.dtype, (base,), contiguous_strides(shape), 0)


@decomposes(aten.native_group_norm.default)
def group_norm(
    out: Any, x: Value, weight: Value | None, bias: Value | None, *sizes_and_epsilon: Any
) -> tuple[Value, ...]:
    *_, groups, epsilon = sizes_and_epsilon
    x, groups = widen_float(x), size_of(groups)
    members = divide(x.shape[1], groups)
    if members is None:
        raise Unsupported("the size of a group is not known")
    grouped = reshape(x, (x.shape[0], groups, members, *x.shape[2:]))
    dims = range(2, len(grouped.shape))
    normalized, center, scale = _normalize(grouped, dims, epsilon)
    result = _affine(reshape(normalized, x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return result, squeeze(center, dims), squeeze(scale, dims)


@decomposes(aten._native_batch_norm_legit_no_training.default)
@decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(out: Any, x: Value, *rest: Any) -> tuple[Value | None, ...]:
    weight, bias, center, variance, *training, _, epsilon = rest
    if any(training):
        raise Unsupported("it updates the running statistics")
    x = widen_float(x)
    scale = _affine(rsqrt(variance.to(x.dtype) + epsilon), weight, None)
    centered = x - _per_channel(center, x)
    return _affine(centered, _per_channel(scale, x), _per_channel(bias, x)), None, None
