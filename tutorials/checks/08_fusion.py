"""The checks for the exercises of chapter 8."""

import random
import re
from types import SimpleNamespace

import numpy as np
import torch
from course import expect

import minidynamo
from minidynamo.codegen.ops import FOLDS


def load(name, shape):
    return SimpleNamespace(shape=shape, at=lambda i, j: f"{name}[{i}, {j}]")


def check_concatenate(answers):
    *heights, width = random.sample(range(2, 8), 4)
    arrays = {name: np.random.rand(rows, width) for name, rows in zip("abc", heights, strict=True)}
    a, b, c = (load(name, array.shape) for name, array in arrays.items())
    shape, at = answers.concatenate(b, c)
    shape, at = answers.concatenate(a, SimpleNamespace(shape=shape, at=at))
    expect(tuple(shape), (sum(heights), width), f"the shape for rows of {heights} together")
    code = f"2 * {at('i', 'j')}"
    result = np.reshape(
        [eval(code, {"i": i, "j": j, **arrays}) for i, j in np.ndindex(*shape)], shape
    )
    expect(result, 2 * np.concatenate(list(arrays.values())), f"the result of `{code}`")


def loop(statement, size=4):
    def elements(i):
        found = re.findall(r"(\w)\[(.*?)\]", statement)
        return [(name, eval(index, {"i": i})) for name, index in found]

    return SimpleNamespace(
        size=size, write=lambda i: elements(i)[0], reads=lambda i: elements(i)[1:]
    )


def memory_after(steps):
    """What each element holds at the end, as the whole history of how it was computed."""
    memory = {}
    for each, i in steps:
        memory[each.write(i)] = id(each), [memory.get(read, read) for read in each.reads(i)]
    return memory


def random_statements():
    second = random.choice(["z[{}] = y[{}]", "x[{}] = z[{}]", "x[{}] = y[{}]", "y[{}] = z[{}]"])
    indices = random.sample(["i", "3 - i", "i + 1", "i + 4", "2 * i", "2 * i + 1"], 2)
    return tuple(each.format(*random.choices(indices, k=2)) for each in ("y[{}] = x[{}]", second))


def check_may_merge(answers):
    for statements in [
        ("y[i] = x[i]", "z[i] = y[i] + x[3 - i]"),
        ("y[i] = x[i]", "z[i] = y[i] + y[i + 1]"),
        ("y[i] = x[i]", "z[i] = y[i - 1]"),
        ("y[i] = x[i]", "z[i] = y[0]"),
        ("y[3 - i] = x[i]", "z[i] = y[3 - i]"),
        ("y[2 * i] = x[i]", "z[i] = y[2 * i + 1]"),
        ("y[i] = x[i]", "x[i] = z[i]"),
        ("y[i] = x[i + 1]", "x[i] = z[i]"),
        ("y[i] = x[i]", "y[3 - i] = z[i]"),
        *(random_statements() for _ in range(40)),
    ]:
        first, second = map(loop, statements)
        apart = memory_after((each, i) for each in (first, second) for i in range(4))
        is_right = all(
            memory_after((each, i) for i in order for each in (first, second)) == apart
            for order in ([0, 1, 2, 3], [3, 2, 1, 0])
        )
        expect(bool(answers.may_merge(first, second)), is_right, f"the verdict on {statements}")
    verdict = answers.may_merge(loop("y[i] = x[i]"), loop("z[i] = x[i]", size=5))
    expect(bool(verdict), False, "the verdict on loops of different sizes")


def check_one_reduction_each(answers):
    def policy(first, second):
        verdict = answers.one_reduction_each(first, second)
        folds = [each.op for each in (*first.body, *second.body) if each.op in FOLDS]
        asked.append((folds, verdict))
        return verdict

    def normalise(x, inner, outer):
        centred = x * 2 - inner(x * 2, 1, keepdim=True)
        return outer(centred.abs(), 1) + 1

    reductions = [torch.sum, torch.amax, torch.amin, torch.prod]
    pairs = [(torch.sum, torch.amax), (torch.sum, torch.sum), random.choices(reductions, k=2)]
    for inner, outer in pairs:
        x, asked = torch.rand(random.randint(4, 9), random.randint(4, 9), dtype=torch.float64), []
        with minidynamo.config.patch(fusion_policy=policy):
            explanation = minidynamo.explain(normalise, backend="numpy")(x, inner, outer)
        for folds, verdict in asked:
            what = f"for two kernels with the reductions {folds}, the verdict is {verdict!r}"
            assert (verdict is True) == (len(folds) <= 1), what
        expect(explanation.result, normalise(x, inner, outer), "the result")
        what = f"the number of kernels for {inner.__name__} and then {outer.__name__}"
        expect(len(explanation.kernels), 2, what)
