"""The checks for the exercises of chapter 11."""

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

    n, m = Symbol("n", 5), Symbol("m", 5)
    for left, right, expected, most in [
        ((n, 1), (3,), [5, 3], 0),
        ((1, n), (m, 1), [5, 5], 0),
        ((n, 4), (2, n, 4), [2, 5, 4], 0),
        ((n,), (m,), [5], 1),
        ((n,), (4,), "a ValueError", 1),
        ((3,), (4,), "a ValueError", 0),
    ]:
        guards.clear()
        try:
            hints = [getattr(size, "hint", size) for size in answers.broadcast(left, right)]
        except ValueError:
            hints = "a ValueError"
        expect(hints, expected, f"the outcome for {left} and {right}, where n and m are 5,")
        assert len(guards) == most, f"{left} and {right} need {most} guards, and have {guards}"
    assert answers.broadcast((n,), (1,))[0] is n, "the result for (n,) and (1,) must hold n itself"


def check_causal_mean(answers):
    compiled = minidynamo.compile(
        answers.causal_mean, backend="eager", dynamic=True, fullgraph=True
    )
    for length in (3, 4, 9):
        x = torch.randn(length, 2)
        expected = torch.stack([x[: t + 1].mean(0) for t in range(length)])
        expect(compiled(x), expected, f"the result for length {length}")
    expect(minidynamo.stats().graphs, 1, "the number of graphs for three lengths")
