"""Loss functions and their derivatives."""

from typing import Any

import torch

from minidynamo.codegen.decompositions.reductions import count
from minidynamo.codegen.decompositions.rules import (
    Checked,
    aten,
    constant,
    decomposes,
    dims_of,
    elementwise,
    widen_float,
)
from minidynamo.codegen.values import (
    Unsupported,
    Value,
    apply,
    position,
    reduce,
    squeeze,
    unsqueeze,
    where,
)
from minidynamo.nn.decompositions.activations import log_sigmoid

NONE, MEAN, SUM = range(3)  # ATen's codes for `reduction=`.


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    dims = dims_of(losses, None)
    total = reduce("sum", losses, dims)
    return squeeze(total / count(losses, dims) if reduction == MEAN else total, dims)


@elementwise(aten.mse_loss.default, float16=False)
def mse_loss(x: Value, target: Value, reduction: int = MEAN) -> Value:
    error = x - target
    return _reduced(error * error, reduction)


@elementwise(aten.mse_loss_backward.default, float16=False)
def mse_loss_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    slope = grad * 2 / count(x, dims_of(x, None)) if reduction == MEAN else grad * 2
    return (x - target) * slope


@elementwise(aten.smooth_l1_loss.default, float16=False)
def smooth_l1_loss(x: Value, target: Value, reduction: int = MEAN, beta: Any = 1.0) -> Value:
    error = apply("abs", x - target)
    return _reduced(where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta), reduction)


@elementwise(aten.huber_loss.default, float16=False)
def huber_loss(x: Value, target: Value, reduction: int = MEAN, delta: Any = 1.0) -> Value:
    error = apply("abs", x - target)
    near = apply("minimum", error, delta)
    return _reduced(near * (error - 0.5 * near), reduction)


@elementwise(aten.binary_cross_entropy_with_logits.default, float16=False)
def binary_cross_entropy_with_logits(
    x: Value,
    target: Value,
    weight: Value | None = None,
    positive_weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    likelihood = log_sigmoid(x)
    if positive_weight is not None:
        likelihood = likelihood * ((positive_weight - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    return _reduced(losses if weight is None else losses * weight, reduction)


def _chosen_classes(x: Value, target: Value, weight: Value | None, ignored: Any) -> Value:
    """A one-hot mask. Comparing along the row, unlike indexing, fuses with the log_softmax."""
    if len(x.shape) != 2 or weight is not None or target.dtype != torch.int64 or x.shape[1] == 0:
        raise Unsupported("the rule is for a batch of unweighted classes")
    wanted = where(apply("eq", target, constant(ignored)), -1, target)
    return apply("eq", position(x.shape, [1]), unsqueeze(wanted, 1))


def check_classes(target: torch.Tensor, classes: int, ignored: int) -> None:
    if target.device.type != "cpu":
        # As in ATen, the GPU asserts instead of making us wait. `gather` does so in one launch.
        target.new_empty(classes).gather(0, target * (target != ignored))
        return
    least, greatest = map(int, torch.aminmax(target))
    if least < 0 or greatest >= classes:
        wrong = target[((target < 0) | (target >= classes)) & (target != ignored)]
        if len(wrong):
            raise IndexError(f"Target {int(wrong[0])} is out of bounds.")


@decomposes(aten.nll_loss_forward.default)
def nll_loss(
    out: Any, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> Checked:
    x = widen_float(x)
    chosen = _chosen_classes(x, target, weight, ignored)
    losses = squeeze(reduce("sum", where(chosen, -x, 0), [1]), [1])
    counted = _reduced(apply("ne", target, ignored).to(x.dtype), SUM)
    total = _reduced(losses, SUM)
    results = {NONE: (losses, 0), SUM: (total, counted), MEAN: (total / counted, counted)}
    return Checked(results[reduction], check_classes, argument=1, limits=(x.shape[1], ignored))


@decomposes(aten.nll_loss_backward.default)
def nll_loss_backward(
    out: torch.Tensor,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: int,
    counted: Value,
) -> Value:
    chosen, grad = _chosen_classes(x, target, weight, ignored), widen_float(grad)
    if reduction == NONE:
        grad = unsqueeze(grad, 1)
    return where(chosen, -grad / widen_float(counted) if reduction == MEAN else -grad, 0)
