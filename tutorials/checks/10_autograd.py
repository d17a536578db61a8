"""The checks for the exercises of chapter 10."""

import functools
from unittest import mock

import torch
from course import expect
from torch.utils.checkpoint import checkpoint

import minidynamo


def saved_by(function, *arguments):
    """The bytes that a call saves for the backward pass, parameters aside."""
    saved = {}

    def note(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*arguments)
    return sum(tensor.nbytes for tensor in saved.values())


def check_ShiftedRelu(answers):
    x = torch.linspace(-3, 2.5, 100, dtype=torch.float64, requires_grad=True)
    expect(answers.ShiftedRelu.apply(x), 2 * torch.relu(x + 1), "the result")
    gradient = torch.randn_like(x)
    (actual,) = torch.autograd.grad(answers.ShiftedRelu.apply(x), x, gradient)
    expect(actual, torch.autograd.grad(2 * torch.relu(x + 1), x, gradient)[0], "the gradient")
    saved = saved_by(answers.ShiftedRelu.apply, x)
    assert 0 < saved <= 100, f"save_for_backward is given {saved} bytes for 100 elements"


def check_cheapest_cut(answers):
    made_from, size, needed = {}, {}, []
    for k in range(30):  # A sum of two products, and two values that are made from it.
        made_from |= {f"p{k}": None, f"q{k}": None, f"sum{k}": [f"p{k}", f"q{k}"]}
        made_from |= {f"a{k}": [f"sum{k}"], f"b{k}": [f"sum{k}"]}
        sizes = [(4, 4, 4, 4, 4), (1, 1, 4, 4, 4), (4, 4, 4, 1, 1)][k % 3]
        size |= dict(zip(list(made_from)[-5:], sizes, strict=True))
        needed += [f"a{k}", f"b{k}"]
    saved = set(answers.cheapest_cut(made_from, size, needed))

    def can_have(name):
        return name in saved or (made_from[name] and all(map(can_have, made_from[name])))

    expect([name for name in needed if not can_have(name)], [], "the list of what cannot be had")
    expect(sum(size[name] for name in saved), 80, "the total size")


def check_deep(answers):
    x, inside = torch.randn(8, 8), [0]
    weights = [torch.nn.Parameter(torch.randn(8, 8) / 3) for _ in range(16)]

    def measured(function, *arguments, **options):
        inside.append(saved_by(function, *arguments) - x.nbytes)  # Its input is counted outside.
        return checkpoint(function, *arguments, **options)

    with mock.patch.object(answers, "checkpoint", measured):
        peak = (saved_by(answers.deep, x, weights) + max(inside)) // x.nbytes
    assert peak <= 8, f"the peak is {peak} activations, and should be at most 8"
    results = (
        minidynamo.compile(answers.deep, backend="aten", fullgraph=True)(x, weights),
        functools.reduce(lambda x, weight: torch.tanh(x @ weight), weights, x),
    )
    expect(*(torch.autograd.grad(each.sum(), weights[0])[0] for each in results), "the gradient")
