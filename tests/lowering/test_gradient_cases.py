"""Programs whose autograd behaviour must survive compilation.

Each takes a `compile` callable and returns all that it observed, which must not depend on
whether `compile` is the identity or a compiler.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.events.lowering import GraphLowered, GraphNotLowered

_ROWS, _COLS = 600, 500
_N = _ROWS * _COLS


def _outcome(fn, *args):
    """Return the result of the call, or the name of the exception it raises."""
    try:
        return fn(*args)
    except Exception as error:  # noqa: BLE001
        return type(error).__name__


def _leaf(*shape):
    """Return a float64 leaf that requires grad."""
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def grad_of_an_unused_branch_stays_none(compile):
    """Inputs that feed only an unused output get no gradient, not zeros or NaN."""

    def heads(shared, main, spare):
        return (shared * main).tanh(), (shared * 0 * spare).sqrt()

    shared, main, spare = _leaf(_N), _leaf(_N), _leaf(_N)
    used, _ = compile(heads)(shared, main, spare)
    used.sum().backward()
    return shared.grad, main.grad, spare.grad


def grad_penalty_needs_double_backward(compile):
    """A gradient taken with create_graph can itself be differentiated."""

    def critic(x, weight):
        return (x * weight).tanh().sum()

    x, weight = _leaf(_N), _leaf(_N)
    score = compile(critic)(x, weight)
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    error = _outcome((score + slope.square().sum()).backward)
    return slope.requires_grad, slope.detach(), error, x.grad, weight.grad


def grad_of_one_output_with_respect_to_another(compile):
    """Outputs computed from one another stay connected in the autograd graph."""

    def model(x):
        features = (x * 2).sigmoid()
        return features, features.square().sum()

    features, score = compile(model)(_leaf(_N))
    return torch.autograd.grad(score, features, allow_unused=True)


def grad_custom_function_given_one_tensor_twice(compile):
    """A custom backward is used, and both argument slots add into a shared input."""

    class StraightThroughGate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, gate):
            ctx.save_for_backward(value)
            return value * (gate > 0)

        @staticmethod
        def backward(ctx, grad):
            (value,) = ctx.saved_tensors
            return grad * 5, grad * value

    def gated(a, b):
        return (StraightThroughGate.apply(a, a) + StraightThroughGate.apply(a, b)).sum()

    a, b = _leaf(_N), _leaf(_N)
    loss = compile(gated)(a, b)
    loss.backward()
    return loss.detach(), a.grad, b.grad


def grad_checkpoint_replays_the_forward_dropout_mask(compile):
    """Recomputation uses the forward's mask, whichever random stream produced it."""

    def block(x):
        return F.dropout(x.t().contiguous(), 0.5).square()

    def model(x):
        return checkpoint(block, x, use_reentrant=False)

    fn = compile(model)
    masks, agreements = [], []
    for _ in range(2):
        x = torch.ones(_ROWS, _COLS, requires_grad=True)
        out = fn(x)
        out.sum().backward()
        masks.append(out != 0)
        agreements.append(torch.equal(x.grad, out.detach().t() * 2))
    kept = [round(mask.float().mean().item(), 1) for mask in masks]
    return agreements, kept, torch.equal(*masks)


def grad_detach_cuts_exactly_one_path(compile):
    """detach and detach_ stop gradients and clear requires_grad on one tensor only."""

    def distil(x):
        student = x.tanh()
        teacher = x * 3 + 1
        teacher.detach_()
        loss = (student - teacher).square().mean()
        return loss, loss.detach(), teacher, teacher.requires_grad

    x = _leaf(1000)
    loss, logged, teacher, seen_inside = compile(distil)(x)
    loss.backward()
    flags = [t.requires_grad for t in (loss, logged, teacher)]
    return flags, seen_inside, logged is loss, logged, x.grad


def grad_flows_through_a_mutated_input(compile):
    """An in-place update of a non-leaf argument joins the caller's autograd history."""

    def amplify(hidden, gain):
        monitor = hidden.detach()
        hidden.mul_(gain).add_(1)
        return monitor

    x, gain = _leaf(_N), _leaf(_N)
    hidden = x + 2
    monitor = compile(amplify)(hidden, gain)
    hidden.square().sum().backward()
    return monitor.requires_grad, monitor, x.grad, gain.grad


CASES = [function for name, function in list(globals().items()) if name.startswith("grad_")]


def assert_same(actual, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected)
    else:
        assert actual == expected


@pytest.mark.parametrize("backend", ["aten", "numpy"])
@pytest.mark.parametrize("case", CASES)
def test_same_as_eager(case, backend):
    torch.manual_seed(0)
    expected = case(lambda function: function)
    torch.manual_seed(0)
    minidynamo.reset()
    with events.recording() as record:
        assert_same(case(lambda function: minidynamo.compile(function, backend=backend)), expected)
    assert not [each for each in record if isinstance(each, GraphNotLowered)]
    assert "backward" in [each.level for each in record if isinstance(each, GraphLowered)]
