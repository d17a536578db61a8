"""The checks for the exercises of chapter 11."""

import random

import torch
from course import expect

import minidynamo


def check_broadcast(answers):
    guards = []

    class Symbol:
        def __init__(self, name, hint):
            self.name, self.hint = name, hint

        def __repr__(self):
            return self.name

        def __eq__(self, other):
            guards.append(f"{self} == {other}")
            return self.hint == getattr(other, "hint", other)

    size, a, b = random.sample(range(2, 30), 3)
    n, m = Symbol("n", size), Symbol("m", size)
    for left, right, expected, most in [
        ((n, 1), (a,), [size, a], 0),
        ((1, n), (m, 1), [size, size], 0),
        ((n, a), (b, n, a), [b, size, a], 0),
        ((n,), (m,), [size], 1),
        ((size,), (n,), [size], 1),
        ((n,), (a,), "a ValueError", 1),
        ((a,), (b,), "a ValueError", 0),
    ]:
        guards.clear()
        try:
            hints = [getattr(each, "hint", each) for each in answers.broadcast(left, right)]
        except ValueError:
            hints = "a ValueError"
        expect(hints, expected, f"the outcome for {left} and {right}, where n and m are {size},")
        assert len(guards) == most, f"{left} and {right} need {most} guards, and have {guards}"
    assert answers.broadcast((n,), (1,))[0] is n, "the result for (n,) and (1,) must hold n itself"


def check_causal_mean(answers):
    compiled = minidynamo.compile(
        answers.causal_mean, backend="eager", dynamic=True, fullgraph=True
    )
    width = random.randint(2, 5)
    for length in random.sample(range(6, 20), 3):
        x = torch.randn(length, width)
        expected = torch.stack([x[: t + 1].mean(0) for t in range(length)])
        expect(compiled(x), expected, f"the result for length {length}")
    expect(minidynamo.stats().graphs, 1, "the number of graphs for three lengths")
