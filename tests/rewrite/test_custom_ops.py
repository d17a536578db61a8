"""A custom op may have effects: it runs once, after the writes before it, and its errors count."""

import types

import pytest
import torch
from harness import assert_same, check, collect, name_of

import minidynamo

calls, state = [], types.SimpleNamespace(scale=1)


@torch.library.custom_op("minidynamo_tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    calls.append((x.tolist(), state.scale))
    if x.sum() < 0 and len(calls) == 1:
        raise ValueError("fails the first time only")
    return x * state.scale


noted.register_fake(torch.empty_like)
IN_ONE_GRAPH, WITH_A_BREAK = [], []
in_one_graph, with_a_break = collect(IN_ONE_GRAPH), collect(WITH_A_BREAK)


@in_one_graph
def before_an_index(x, index):
    return noted(noted(x) + 1)[index]


@in_one_graph
def after_an_index(x, index):
    with torch.no_grad():
        y = noted(x[index])
    state.scale = 2
    return y


@with_a_break
def after_a_python_write(x, index):
    state.scale = 3
    return noted(x + 1) * 2


@with_a_break
def before_a_read_of_what_it_changes(x, index):
    return noted(x + 1) * len(calls)


@with_a_break
def in_a_try_block(x, index):
    try:
        return noted(x * 2)[index]
    except (ValueError, IndexError):
        return x


@with_a_break
def before_a_write_and_an_index(x, index):
    y = noted(x)
    state.scale = 5
    x += 1
    return y[index]


@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize("function", IN_ONE_GRAPH + WITH_A_BREAK, ids=name_of)
def test_effects_and_errors_are_eagers(function, backend):
    def observe(function, value, index):
        calls.clear()
        state.scale, x = 1, torch.full((2,), value)
        try:
            result = function(x, torch.tensor([index]))
        except (ValueError, IndexError) as error:
            result = type(error).__name__
        return result, x, list(calls), state.scale, torch.is_grad_enabled()

    compiled = minidynamo.compile(function, backend=backend, fullgraph=function in IN_ONE_GRAPH)
    for arguments in ((1.0, 0), (1.0, 9), (-5.0, 0), (2.0, 1)):
        assert_same(observe(compiled, *arguments), observe(function, *arguments))
    assert minidynamo.stats().graphs


@torch.library.custom_op("minidynamo_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([row + torch.rand((), dtype=torch.float32) for row in x.unbind()])


noisy.register_fake(torch.empty_like)


@pytest.mark.needs("cheap_breaks")
@pytest.mark.parametrize("index", [0, 9])
def test_an_op_that_only_computes_needs_no_break(index):
    def function(x, index, log):
        log.append("before")
        try:
            return noisy(x + 1)[index]
        except IndexError:
            return torch.rand(1)

    check(function, torch.ones(2), torch.tensor([index]), [], backend="numpy")
