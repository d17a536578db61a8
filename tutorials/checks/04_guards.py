"""The checks for the exercises of chapter 4."""

import functools
import random
import sys
import weakref

import torch
from course import expect

import minidynamo
from minidynamo.tracer import registry


def check_tensor_guard(answers):
    class Subclass(torch.Tensor):
        pass

    n = random.randint(2, 9)
    example = torch.zeros(n, n)
    guard, reference = answers.tensor_guard(example), weakref.ref(example)
    del example
    for what, value, passes in [
        ("other data", torch.ones(n, n), True),
        ("a part of a bigger tensor, with the same layout", torch.ones(n + 2, n)[2:], True),
        ("another shape", torch.zeros(n + 1, n), False),
        ("another dtype", torch.zeros(n, n, dtype=torch.float64), False),
        ("another device", torch.zeros(n, n, device="meta"), False),
        ("a transposed tensor", torch.zeros(n, n).t(), False),
        ("a tensor that requires grad", torch.zeros(n, n, requires_grad=True), False),
        ("a subclass, which may change any op", torch.zeros(n, n).as_subclass(Subclass), False),
        ("None", None, False),
    ]:
        expect(bool(guard(value)), passes, f"the verdict on {what}")
    assert reference() is None, "the guard keeps the example alive"

    guard = answers.tensor_guard(torch.zeros(2 * n)[::2])
    for step in (2, 3):
        verdict = bool(guard(torch.zeros(n * step)[::step]))
        expect(verdict, step == 2, f"for an example of stride 2, the verdict on stride {step}")


def check_model_switch_interval(answers):
    def scaled(x):
        return x * sys.getswitchinterval() * 1000

    first, second = (each / 1000 for each in random.sample(range(1, 20), 2))
    x, original = torch.tensor(1.0), sys.getswitchinterval()
    compiled = minidynamo.compile(scaled, backend="eager", fullgraph=True)
    with minidynamo.extend.temporarily():
        registry.model(sys.getswitchinterval)(answers.model_switch_interval)
        try:
            for interval in (first, first, second, first):
                sys.setswitchinterval(interval)
                expect(compiled(x), scaled(x), f"the result for an interval of {interval}")
        finally:
            sys.setswitchinterval(original)
        expect(minidynamo.stats().graphs, 2, "the number of graphs for two intervals")


def check_run_steps(answers):
    compile = functools.partial(minidynamo.compile, backend="eager")
    x, steps = torch.randn(()) + 34, random.randint(3, 7)
    expect(answers.run_steps(compile, x, steps), (x - 2) / 2**steps + 2, "the result")
    expect(minidynamo.stats().graphs, 1, "the number of graphs")
