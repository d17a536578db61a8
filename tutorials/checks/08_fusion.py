"""The checks for the exercises of chapter 8."""

import re
from types import SimpleNamespace

import numpy as np
import torch
from course import expect

import minidynamo


def load(name, shape):
    return SimpleNamespace(shape=shape, at=lambda i, j: f"{name}[{i}, {j}]")


def check_concatenate(answers):
    arrays = {name: np.random.rand(rows, 2) for name, rows in [("a", 2), ("b", 3), ("c", 4)]}
    a, b, c = (load(name, array.shape) for name, array in arrays.items())
    shape, at = answers.concatenate(b, c)
    shape, at = answers.concatenate(a, SimpleNamespace(shape=shape, at=at))
    expect(tuple(shape), (9, 2), "the shape of a, b and c together")
    code = f"2 * {at('i', 'j')}"
    result = [[eval(code, {"i": i, "j": j, **arrays}) for j in range(2)] for i in range(9)]
    expect(np.array(result), 2 * np.concatenate(list(arrays.values())), f"the result of `{code}`")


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
    def normalise(x):
        centred = x * 2 - (x * 2).sum(1, keepdim=True)
        return centred.abs().amax(1) + 1

    x = torch.randn(8, 16)
    with minidynamo.config.patch(fusion_policy=answers.one_reduction_each):
        explanation = minidynamo.explain(normalise, backend="numpy")(x)
    expect(explanation.result, normalise(x), "the result")
    kernels = [" ".join(kernel.ops) for kernel in explanation.kernels]
    assert not any("sum" in ops and "amax" in ops for ops in kernels), f"two reductions: {kernels}"
    expect(len(kernels), 2, "the number of kernels")
