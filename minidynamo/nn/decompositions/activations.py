"""Activation functions, each followed by its derivative. The core has `relu` and `sigmoid`."""

import math
from typing import Any

import torch

from minidynamo.codegen.decompositions.arithmetic import clamp, clamp_between, scaled, sigmoid
from minidynamo.codegen.decompositions.rules import (
    aten,
    decomposes,
    elementwise,
    fitting,
    is_constant,
    promote,
    widen_float,
)
from minidynamo.codegen.values import Value, apply, where


def exp(x: Value) -> Value:
    return apply("exp", x)


@decomposes(aten.threshold.default)
def threshold(out: torch.Tensor, x: Value, limit: Any, value: Any) -> Value:
    x = promote(x, out.dtype)
    return where(x <= fitting(limit, x.dtype), fitting(value, out.dtype), x)


@elementwise(aten.threshold_backward.default)
def threshold_backward(grad: Value, x: Value, limit: Any) -> Value:
    return where(x <= limit, 0, grad)


@elementwise(aten.leaky_relu.default)
def leaky_relu(x: Value, slope: Any = 0.01) -> Value:
    if isinstance(slope, float) and 1e-30 < slope <= 1:
        return apply("maximum", x, x * slope)
    return where(x > 0, x, x * slope)


@elementwise(aten.leaky_relu_backward.default)
def leaky_relu_backward(grad: Value, x: Value, slope: Any, is_result: bool) -> Value:
    return where(x > 0, grad, grad * slope)


@elementwise(aten.sigmoid_backward.default)
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y) * y


@elementwise(aten.tanh_backward.default)
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - y * y)


@elementwise(aten.silu.default)
def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


@elementwise(aten.silu_backward.default)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


# GELU's gate is approximately (1 + tanh(u)) / 2 with u = x (A + B x²). That equals sigmoid(2u),
# and an exp costs less than a tanh.
_A = math.sqrt(2 / math.pi)
_B = 0.044715 * _A


def _exp_of_minus_2u(x: Value) -> Value:
    return exp((x * x * (-2 * _B) - 2 * _A) * x)


@elementwise(aten.gelu.default)
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x / (1 + _exp_of_minus_2u(x))
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


@elementwise(aten.gelu_backward.default)
def gelu_backward(grad: Value, x: Value, *, approximate: str = "none") -> Value:
    if approximate == "tanh":
        gate = 1 / (1 + _exp_of_minus_2u(x))
        return grad * gate * (1 + x * (1 - gate) * (x * x * (6 * _B) + 2 * _A))
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + apply("erf", x * math.sqrt(0.5))) + x * density)


@elementwise(aten.softplus.default)
def softplus(x: Value, beta: Any = 1, limit: Any = 20) -> Value:
    z = scaled(x, beta)
    smooth = apply("log1p", exp(z))
    return where(z > fitting(limit, x.dtype), x, smooth if is_constant(beta, 1) else smooth / beta)


@elementwise(aten.softplus_backward.default)
def softplus_backward(grad: Value, x: Value, beta: Any, limit: Any) -> Value:
    z = scaled(x, beta)
    return where(z > limit, grad, grad * exp(z) / (exp(z) + 1))


@elementwise(aten.mish.default)
def mish(x: Value) -> Value:
    return x * apply("tanh", apply("log1p", exp(x)))


@elementwise(aten.elu.default)
def elu(x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    negative = scaled(apply("expm1", scaled(x, input_scale)), alpha * scale)
    return where(x < 0, negative, scaled(x, scale))


@decomposes(aten.elu_backward.default)
def elu_backward(
    out: torch.Tensor,
    grad: Value,
    alpha: Any,
    scale: Any,
    input_scale: Any,
    is_result: bool,
    x: Value,
) -> Value:
    grad, x = promote(grad, out.dtype), promote(x, out.dtype)
    slope = x + alpha * scale if is_result else exp(scaled(x, input_scale)) * (alpha * scale)
    if out.device.type == "cpu":  # ATen's vector loops ask the opposite question. It shows at NaN.
        return where(x > 0, scaled(grad, scale), scaled(grad, input_scale) * slope)
    return where(x <= 0, scaled(grad, input_scale) * slope, scaled(grad, scale))


@decomposes(aten.hardtanh.default)
def hardtanh(out: torch.Tensor, x: Value, low: Any = -1, high: Any = 1) -> Value:
    return clamp_between(out, x, low, high)


@decomposes(aten.hardtanh_backward.default)
def hardtanh_backward(out: torch.Tensor, grad: Value, x: Value, low: Any, high: Any) -> Value:
    grad, x = promote(grad, out.dtype), promote(x, out.dtype)
    if out.device.type == "cpu":  # There, as in `elu_backward`, NaN goes the other way.
        return where((x > low) & (x < high), grad, 0)
    return where((x <= low) | (x >= high), 0, grad)


@elementwise(aten.hardsigmoid.default)
def hardsigmoid(x: Value) -> Value:
    return clamp(x + 3, 0, 6) / 6


@elementwise(aten.hardswish.default)
def hardswish(x: Value) -> Value:
    return x * clamp(x + 3, 0, 6) / 6


def log_sigmoid(x: Value) -> Value:
    return apply("minimum", x, 0) - apply("log1p", exp(-apply("abs", x)))


@decomposes(aten.native_dropout_backward.default)
def dropout_backward(out: torch.Tensor, grad: Value, mask: Value, scale: Any) -> Value:
    return widen_float(grad) * promote(mask, grad.dtype) * scale
