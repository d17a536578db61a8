"""What has died uses up nobody's recompile limit."""

import functools
import gc
import itertools

import pytest
import torch
from harness import assert_same, collect, name_of
from torch import nn

import minidynamo
from minidynamo.cache import recompiles

X = torch.ones(2)
MAKERS = []
compile = functools.partial(minidynamo.compile, backend="eager")


@collect(MAKERS)
def sequential(n):
    return nn.Sequential(nn.Linear(2, 2), *(nn.Tanh() for _ in range(n)))


@collect(MAKERS)
def module_of_a_new_class(n):
    return type("Fresh", (nn.Module,), {"forward": lambda self, x: x + n})()


@collect(MAKERS)
def object_of_a_new_class(n):
    return type("Fresh", (), {"__call__": lambda self, x: x + n})()


@collect(MAKERS)
def closure(n):
    steps = [torch.sin] * (n + 1)
    return lambda x: sum(step(x) for step in steps)


@collect(MAKERS)
def closure_with_a_break(n):
    weights = torch.ones([1] * n)

    def function(x):
        minidynamo.graph_break()
        return x * weights

    return function


@pytest.mark.needs("polyfills")
@pytest.mark.parametrize("make", MAKERS, ids=name_of)
def test_short_lived_callables_all_run_compiled(make, monkeypatch):
    monkeypatch.setattr(recompiles, "KEYS_PER_CACHE", 3)
    with minidynamo.config.patch(recompile_limit=2):
        for n in range(12):
            function = make(n)
            assert_same(compile(function)(X), function(X))
            del function
            gc.collect(1)
    assert (minidynamo.stats().graphs, minidynamo.stats().fallbacks) == (12, 0)


def test_short_lived_modules_as_arguments():
    apply = compile(lambda model, x: model(x))
    for n in range(20):
        apply(sequential(n), X)
    assert (minidynamo.stats().graphs, minidynamo.stats().fallbacks) == (20, 0)


def test_code_outlives_its_module_for_the_next_one_like_it():
    for _ in range(3):
        compile(sequential(1))(X)
    assert minidynamo.stats().graphs == 1


def test_one_function_cannot_compile_without_end(monkeypatch):
    monkeypatch.setattr(recompiles, "KEYS_PER_CACHE", 3)
    apply = compile(lambda model, x: model(x))
    with minidynamo.config.patch(recompile_limit=2), pytest.warns(minidynamo.RecompileLimitWarning):
        for n in range(12):
            apply(sequential(n), X)
    assert minidynamo.stats().graphs == 6


def test_a_module_that_is_compiled_afresh_for_each_call_keeps_its_count():
    model = nn.Tanh()
    with minidynamo.config.patch(recompile_limit=2), pytest.warns(minidynamo.RecompileLimitWarning):
        for n in range(5):
            compile(model, dynamic=False)(torch.ones(n))
    assert minidynamo.stats().graphs == 2


def test_things_with_few_values_do_not_reach_the_limit_together():
    def function(x, bias, is_scaled):
        return (x * 2 if is_scaled else x) + (0 if bias is None else bias)

    compiled = compile(function)
    for size, bias, is_scaled in itertools.product((1, 2, 3), (None, X[0]), (True, False)):
        for dtype in (torch.float32, torch.int64):
            compiled(torch.ones(size, dtype=dtype), bias, is_scaled)
    assert (minidynamo.stats().graphs, minidynamo.stats().fallbacks) == (16, 0)


def test_combinations_have_an_end_too(monkeypatch):
    monkeypatch.setattr(recompiles, "COMBINATIONS", 2)
    compiled = compile(lambda x, a, b, c: x + a + b + c)
    with minidynamo.config.patch(recompile_limit=3), pytest.warns(minidynamo.RecompileLimitWarning):
        for flags in itertools.product((True, False), repeat=3):
            compiled(X, *flags)
    assert minidynamo.stats().graphs == 6


def test_objects_that_print_alike_are_different_values():
    apply, functions = compile(lambda f, x: f(x)), [eval(f"lambda x: x * {n}") for n in range(5)]
    with minidynamo.config.patch(recompile_limit=3), pytest.warns(minidynamo.RecompileLimitWarning):
        for function in functions:
            assert_same(apply(function, X), function(X))
    assert minidynamo.stats().graphs == 3


class Tells(nn.Module):
    def forward(self, x):
        return x + minidynamo.is_compiling()


def after_a_break(x, callee=Tells()):  # noqa: B008
    minidynamo.graph_break()
    return callee(x)


@pytest.mark.parametrize("function", [Tells(), after_a_break], ids=["start", "resume point"])
def test_past_the_limit_callees_are_not_compiled_either(function):
    compiled = compile(function, dynamic=False)
    with minidynamo.config.patch(recompile_limit=2):
        with pytest.warns(minidynamo.RecompileLimitWarning) as caught:
            ran_compiled = [bool(compiled(torch.zeros(n)).all()) for n in (1, 2, 3, 4, 5, 1)]
    assert ran_compiled == [True, True, False, False, False, True]
    assert (len(caught), minidynamo.stats().graphs) == (1, 2)
