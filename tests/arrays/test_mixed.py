"""Graphs that hold both torch's ops and NumPy's calls."""

import numpy as np
import pytest
import torch
from harness import assert_same, check, collect, name_of, observe

import minidynamo

programs = []


@collect(programs)
def grad_mode_spans_a_numpy_call(weight, tensor, array):
    with torch.no_grad():
        before = weight * 2
        middle = torch.from_numpy(before.numpy() + array)
        after = weight * middle
    return before, after, weight * after


@collect(programs)
def autocast_spans_a_numpy_call(weight, tensor, array):
    with torch.autocast("cpu"):
        before = tensor @ tensor.T
        middle = torch.from_numpy(np.tanh(array))
        after = middle @ tensor.T
    return before, after, tensor @ tensor.T


@collect(programs)
def gradients_flow_around_a_numpy_call(weight, tensor, array):
    hidden = (weight * tensor).sin()
    mask = torch.from_numpy(hidden.detach().numpy() > array)
    return (hidden * mask).sum() + hidden.mean()


@collect(programs)
def each_side_sees_the_writes_of_the_other(weight, tensor, array):
    made = tensor * 2
    view = made[1:].numpy()
    first = view + 1
    made.add_(1)
    second = view + 1
    view[::2] *= array[1::2]
    return first, second, made * 2


@collect(programs)
def two_tensors_share_one_array(weight, tensor, array):
    made = array + 1
    upper, lower = torch.from_numpy(made[:-1]), torch.from_numpy(made[1:])
    before = lower * 2
    upper.mul_(3)
    return before, lower * 2, made.sum(0)


@collect(programs)
def sizes_cross_over(weight, tensor, array):
    rows = (tensor + 1).size(0)
    scaled = np.ones(3) * rows
    return tensor.reshape(rows, -1) * rows, scaled, np.zeros(rows)


@collect(programs)
def random_numbers_keep_their_order(weight, tensor, array):
    first = torch.rand_like(tensor).numpy() + array
    return first, torch.rand_like(tensor) + torch.from_numpy(first)


@collect(programs)
def operators_between_the_two(weight, tensor, array):
    return tensor * array.sum(), tensor.numpy().max() * array


def run(function, rows):
    def steps():
        weight, tensor = torch.randn(rows, 300, requires_grad=True), torch.randn(rows, 300)
        array = np.random.rand(rows, 300).astype(np.float32)
        result = function(weight, tensor, array)
        if isinstance(result, torch.Tensor):
            result.backward()
        return result, weight.grad, tensor, array, torch.is_grad_enabled()

    outcome = observe(steps)
    assert not isinstance(outcome["value"], Exception), outcome["value"]
    return outcome


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["auto", "numpy", "aten"])
@pytest.mark.parametrize("program", programs, ids=name_of)
def test_one_graph_that_matches_eager(program, backend, dynamic):
    compiled = minidynamo.compile(program, backend=backend, dynamic=dynamic, fullgraph=True)
    for rows in (5, 5, 7):
        assert_same(run(compiled, rows), run(program, rows))


def test_numpy_folds_sizes_and_constants_in_a_program_of_tensors():
    def scaled(x):
        return x / np.prod(x.shape) + np.sqrt(4.0)

    check(scaled, torch.arange(4.0))
