"""The checks for step 9, the backward pass."""

import copy
import random
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent))

from nano_checking import captured, counted, matrix, number, ops_of, same
from nano_gpt import GPT, VOCABULARY, train


def example():
    """A function, and its inputs. One needs no gradient, and one gets none."""
    scale = number()

    def layer(x, weight, unused):
        return (x.argmax(), (x @ weight * scale + 1).sin())

    x = matrix()
    weight = torch.randn(x.shape[1], 3, requires_grad=True)
    return layer, [x, weight, torch.randn(2, requires_grad=True)]


def other_call(function, inputs):
    """Other inputs, and a tangent, with eager's outputs and gradients for them."""
    inputs = [torch.randn_like(each).requires_grad_(each.requires_grad) for each in inputs]
    outputs = function(*inputs)
    tangent = torch.randn_like(outputs[1])
    gradients = [None, *torch.autograd.grad(outputs[1], inputs[1], tangent), None]
    return inputs, tangent, list(outputs), gradients


def check_joint_graph(nano):
    function, examples = example()
    joint = nano.lower_joint(captured(function), examples, 1)
    assert "cos" in ops_of(joint), f"the derivative of sin is not among {ops_of(joint)}"
    inputs, tangent, *expected = other_call(function, examples)
    same([list(each) for each in joint(*inputs, tangent)], expected, "(outputs, gradients)")


def check_partition(nano):
    function, examples = example()
    forward, backward = nano.partition(nano.lower_joint(captured(function), examples, 1))
    assert "cos" not in ops_of(forward), "the forward graph has a part of the backward pass"
    assert ops_of(backward).count("mm") == 1, "the backward graph should have just one product"
    inputs, tangent, outputs, gradients = other_call(function, examples)
    first, second, *saved = forward(*inputs)
    same([first, second], outputs, "the forward graph's output")
    assert len(saved) == 2, f"only x and the operand of sin are needed, but {len(saved)} are saved"
    same(list(backward(*saved, tangent)), gradients, "the backward graph's output")


def check_autograd(nano):
    def wave(x):
        return (x.sin() * x + 1).exp().view(-1), x.detach() * 2

    compiled, x = nano.compile(wave), matrix(requires_grad=True)
    with counted(nano, "the first call", backwards=1):
        first, constant = compiled(x)
    assert not constant.requires_grad, "an output that has no gradient must not require grad"
    second, _ = compiled(x / 2)
    with counted(nano, "the backward pass of two calls", launches=2):
        ours = torch.autograd.grad(first.sum() + (second * second).sum(), x)
    eagers = torch.autograd.grad(wave(x)[0].sum() + (wave(x / 2)[0] ** 2).sum(), x)
    same(ours, eagers, "the gradient through two calls")

    def transposed(x):
        return (x.view(-1) * 2).view(x.shape) + 1

    tangent = torch.randn(x.T.shape).T
    ours, eagers = (
        torch.autograd.grad(f(x), x, tangent) for f in (nano.compile(transposed), transposed)
    )
    same(ours, eagers, "the gradient for a tangent that is not contiguous")

    def curvature(function):
        (slope,) = torch.autograd.grad(function(x)[0].sum(), x, create_graph=True)
        assert slope.requires_grad, "with create_graph=True, the gradient must require grad"
        return torch.autograd.grad(slope.sum(), x)

    same(curvature(compiled), curvature(wave), "the second derivative")

    y = x * 1
    output, _ = compiled(y)
    y.add_(1)
    try:
        output.sum().backward()
    except RuntimeError:
        return
    raise AssertionError("a saved tensor was overwritten, and the backward pass did not notice")


def check_trains_a_gpt(nano):
    model, batches = GPT(), [torch.randint(VOCABULARY, (4, 9)) for _ in range(2)] * 3
    twin, seed = copy.deepcopy(model), random.randrange(10**6)
    eagers = train(model, batches, seed)
    with counted(nano, "training a GPT", graphs=1, breaks=0, backwards=1):
        launches = nano.stats["launches"]
        ours = train(nano.compile(twin), batches, seed)
    assert nano.stats["launches"] - launches >= 4 * len(batches), "too few kernels ran"
    same(torch.tensor(ours), torch.tensor(eagers), "the list of losses")
