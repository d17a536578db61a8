"""Solutions for chapter 4. Try the exercises first."""

import sys

from minidynamo.guards.checks import Equal
from minidynamo.guards.sources import Apply
from minidynamo.tracer.values import Constant


def tensor_guard(example):
    def describe(tensor):
        return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad

    cls, expected = type(example), describe(example)
    return lambda value: type(value) is cls and describe(value) == expected  # The type comes first.


def model_switch_interval(trace):
    interval = sys.getswitchinterval()
    trace.guard(Equal(Apply(sys.getswitchinterval), interval))
    return Constant(interval)


def run_steps(compile, x, steps):
    @compile
    def step(x, options):
        return x * options.decay + 1

    class Options:  # An object is guarded on its class, and each `class` statement makes a new one.
        decay = 0.5

    for _ in range(steps):
        x = step(x, Options())
    return x
