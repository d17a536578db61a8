"""Exercises for chapter 4. Check them with `python tutorials/check.py 4`."""

import sys

import torch

from minidynamo.guards.checks import Equal
from minidynamo.guards.sources import Apply
from minidynamo.tracer.values import Constant


def tensor_guard(example):
    """A function `guard(value)` that says whether code compiled for `example` may run on `value`.

    Such code reads the tensor's memory directly, and is compiled with or without a backward pass.
    `value` may be any object. The guard must not keep `example` alive.
    """
    raise NotImplementedError


def model_switch_interval(trace):
    """What the tracer does in place of calling `sys.getswitchinterval()`.

    Return the interval as a `Constant`, and guard it with `trace.guard(check)`. `Apply(function)`
    is the source that calls a function, and `Equal(source, value)` is a check.
    """
    raise NotImplementedError


def run_steps(compile, x, steps):
    """This compiles again on every turn. Make it compile once, and give the same result.

    To see why, run `MINIDYNAMO_LOGS=recompiles python tutorials/check.py 4`.
    """

    @compile
    def step(x, options):
        return x * options.decay + 1

    for _ in range(steps):

        class Options:
            decay = 0.5

        x = step(x, Options())
    return x
