"""The checks for the exercises of chapter 6."""

import bisect
import operator
import random
from types import SimpleNamespace

import torch
from course import expect

import minidynamo
from minidynamo.tracer import registry


class Private(dict):
    def __iter__(self):
        raise AssertionError("do not copy the real dict or loop over it")

    copy = keys = values = items = __iter__


def outcome(operation, *arguments):
    try:
        return operation(*arguments)
    except KeyError:
        return "a KeyError"


def check_PendingDict(answers):
    for length in list(range(1, 9)) * 200:
        real, eager = Private(a=1, b=2), {"a": 1, "b": 2}
        pending, story = answers.PendingDict(real), f"d = {eager}"
        for value in range(length):
            key = random.choice("abc")
            text, operation, *rest = random.choice(
                [
                    (f"{key!r} in d", operator.contains),
                    (f"d[{key!r}]", operator.getitem),
                    (f"d[{key!r}] = {value}", operator.setitem, value),
                    (f"del d[{key!r}]", operator.delitem),
                ]
            )
            story += f"; {text}"
            actual, expected = (outcome(operation, each, key, *rest) for each in (pending, eager))
            expect(actual, expected, f"the outcome of `{story}`")
        expect(dict(dict.items(real)), {"a": 1, "b": 2}, "the real dict, before replay,")
        pending.replay()
        expect(list(dict.items(real)), list(eager.items()), f"the real dict after `{story}`")


def check_bisect_right(answers):
    starts = [0, *sorted(random.choices(range(1, 600), k=63))]
    phases = [SimpleNamespace(start=start, rate=rate) for rate, start in enumerate(starts, 1)]
    for wanted in (-1, *starts):
        count = answers.bisect_right(phases, wanted, key=lambda each: each.start)
        expect(count, bisect.bisect_right(starts, wanted), f"the count up to {wanted}")

    def scaled(x, phases, step):
        return x * phases[bisect.bisect_right(phases, step, key=lambda each: each.start) - 1].rate

    x = torch.tensor(1.0)
    with minidynamo.extend.temporarily():
        registry.polyfill(bisect.bisect_right)(answers.bisect_right)
        for step in (0, random.randrange(600), random.choice(starts), 999):
            explain = minidynamo.explain(scaled, backend="eager", fullgraph=True)
            explanation = explain(x, phases, step)
            expect(explanation.result, scaled(x, phases, step), f"the result at step {step}")
            guarded = sum(".start ==" in each.expression for each in explanation.guards)
            assert guarded <= 8, f"the starts of {guarded} of the 64 phases are guarded"
