"""Fusion keeps few tensors alive."""

import contextlib

import pytest
import torch

import minidynamo
from minidynamo import events
from minidynamo.codegen import compiler
from minidynamo.codegen.loops import Kernel

TURNS = 20
WEIGHT = (torch.randn(32, 32) / 8).requires_grad_()


def sum_of_library_results(x):
    return sum(x.roll(turn, 0) for turn in range(TURNS))


def two_sums(x):
    total = squares = 0
    for turn in range(TURNS):
        rolled = x.roll(turn, 0)
        total, squares = total + rolled, squares + rolled * rolled
    return total, squares


def one_row_of_each(x):
    return sum(x.roll(turn, 0)[0] for turn in range(TURNS))


def state_that_a_library_reads(x):
    total = 0
    for _ in range(TURNS):
        x = x * 0.5 + 1
        total = total + x.roll(1, 0)
    return total


def sum_of_stencils(x):
    total = 0
    for _ in range(TURNS):
        x = (x + x.t()) * 0.5 + 1
        total = total + x
    return total


def weight_used_many_times(x):
    x = x[:1]
    for _ in range(TURNS):
        x = (x @ WEIGHT).tanh()
    return x


def rows_and_columns_of_a_weight(x):
    x = x[0]
    for turn in range(TURNS):
        x = (x * WEIGHT[turn] + WEIGHT[:, turn : turn + 1].t()).tanh()
    return x


def most_alive(scheduler, elements):
    """How many temporaries of a given size are in use at once, if none shares its memory."""
    first, last = {}, {}
    for place, step in enumerate(scheduler.steps):
        for buffer in scheduler.writes(step):
            first.setdefault(buffer, place)
        last |= dict.fromkeys(scheduler.reads(step), place)
    spans = [(at, last.get(each, at)) for each, at in first.items() if each.elements >= elements]
    return max((sum(start <= at <= end for start, end in spans) for at, _ in spans), default=0)


@pytest.mark.parametrize(
    "program",
    [
        sum_of_library_results,
        two_sums,
        one_row_of_each,
        state_that_a_library_reads,
        sum_of_stencils,
        weight_used_many_times,
        rows_and_columns_of_a_weight,
    ],
)
def test_few_temporaries_are_alive_at_once(program, monkeypatch):
    schedulers = []

    def remember(module, scheduler):
        schedulers.append(scheduler)
        return contextlib.nullcontext()

    monkeypatch.setitem(compiler.AROUND_GENERATION, "test", remember)
    x = torch.randn(32, 32)
    with events.recording():  # Then the backward graph is compiled at once.
        result = minidynamo.compile(program, backend="numpy", fullgraph=True)(x)
    torch.testing.assert_close(result, program(x), atol=1e-4, rtol=1e-4)
    assert any(isinstance(step, Kernel) for step in schedulers[-1].steps)
    assert 0 < max(most_alive(each, x.numel()) for each in schedulers) <= 7
