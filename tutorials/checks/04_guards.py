"""The checks for the exercises of chapter 4."""

import functools
import sys
import weakref

import torch
from course import expect

import minidynamo
from minidynamo.tracer import registry


def check_tensor_guard(answers):
    class Subclass(torch.Tensor):
        pass

    example = torch.zeros(3, 3)
    guard, reference = answers.tensor_guard(example), weakref.ref(example)
    del example
    for what, value, passes in [
        ("other data", torch.ones(3, 3), True),
        ("a part of a bigger tensor, with the same layout", torch.ones(5, 3)[2:], True),
        ("another shape", torch.zeros(4, 3), False),
        ("another dtype", torch.zeros(3, 3, dtype=torch.float64), False),
        ("another device", torch.zeros(3, 3, device="meta"), False),
        ("a transposed tensor", torch.zeros(3, 3).t(), False),
        ("a tensor that requires grad", torch.zeros(3, 3, requires_grad=True), False),
        ("a subclass, which may change any op", torch.zeros(3, 3).as_subclass(Subclass), False),
        ("None", None, False),
    ]:
        expect(bool(guard(value)), passes, f"the verdict on {what}")
    assert reference() is None, "the guard keeps the example alive"

    guard = answers.tensor_guard(torch.zeros(6)[::2])
    for step in (2, 3):
        verdict = bool(guard(torch.zeros(3 * step)[::step]))
        expect(verdict, step == 2, f"for an example of stride 2, the verdict on stride {step}")


def check_model_switch_interval(answers):
    def scaled(x):
        return x * sys.getswitchinterval() * 1000

    x, original = torch.tensor(1.0), sys.getswitchinterval()
    compiled = minidynamo.compile(scaled, backend="eager", fullgraph=True)
    with minidynamo.extend.temporarily():
        registry.model(sys.getswitchinterval)(answers.model_switch_interval)
        try:
            for interval in (0.002, 0.002, 0.008):
                sys.setswitchinterval(interval)
                expect(compiled(x), scaled(x), f"the result for an interval of {interval}")
        finally:
            sys.setswitchinterval(original)
    expect(minidynamo.stats().graphs, 2, "the number of graphs for two intervals")


def check_run_steps(answers):
    compile = functools.partial(minidynamo.compile, backend="eager")
    expect(answers.run_steps(compile, torch.tensor(34.0), 5), torch.tensor(3.0), "the result")
    expect(minidynamo.stats().graphs, 1, "the number of graphs")
