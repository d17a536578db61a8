"""Greenlets share a thread, and leave their compiled calls in any order."""

import gc
import itertools

import pytest
import torch
from greenlet import getcurrent, greenlet
from harness import Graphs, assert_same

import minidynamo

X = torch.ones(3)


def handler(x):
    y = x + 1
    getcurrent().parent.switch()
    return y * 2


def is_hook_on():
    before = minidynamo.stats().frames
    eval("lambda x: x.sin()")(X)
    return minidynamo.stats().frames > before


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))])
@pytest.mark.parametrize("is_direct", [True, False], ids=["run directly", "run from a frame"])
def test_each_greenlet_keeps_its_own_compiler(order, is_direct):
    backends, running = [Graphs() for _ in order], []
    for backend in backends:
        compiled = minidynamo.compile(handler, backend=backend)
        running.append(greenlet(compiled if is_direct else lambda x, fn=compiled: fn(x)))
        running[-1].switch(X)
        assert not is_hook_on()
    del compiled
    for number in order:
        assert_same(running[number].switch(), X * 4)
        assert not is_hook_on()
    assert [len(each) for each in backends] == [2, 2, 2]


def test_a_greenlet_that_is_dropped_inside_a_compiled_call():
    first, second = (greenlet(minidynamo.compile(handler, backend="eager")) for _ in range(2))
    first.switch(X), second.switch(X)
    del first
    gc.collect()
    assert_same(second.switch(), X * 4)
    assert not is_hook_on()


def test_a_greenlet_outlives_the_compiled_call_that_started_it():
    def start(x):
        child = greenlet(minidynamo.disable(handler))
        child.switch(x)
        return child, x - 1

    graphs = Graphs()
    child, _ = minidynamo.compile(start, backend=graphs)(X)
    assert_same(child.switch(), X * 4)
    assert len(graphs) == 1 and not is_hook_on()
