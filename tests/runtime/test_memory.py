import dataclasses
import gc
import itertools
import linecache
import os
import sys
import weakref

import pytest
import torch
from torch import nn

import minidynamo


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


@pytest.mark.slow
def test_a_million_calls_change_no_reference_count_and_grow_no_memory():
    captured = object()

    def function(first, *rest, flag, **others):
        if flag == 1:
            return first, rest, captured
        try:
            minidynamo.graph_break()
            if flag == 3:
                raise KeyError(first)
        finally:
            others.clear()
        return first, captured

    compiled, token = minidynamo.compile(function, dynamic=False), object()

    def call(times):
        for _ in range(times // 10):
            for flag in (1, 1, 1, 1, 1, 1, 1, 1, 2, 3):  # A return, a hand-off and an exception.
                try:
                    compiled(token, token, flag=flag, other=token)
                except KeyError:
                    pass

    def measure():
        gc.collect()
        watched = (token, captured, function, function.__code__, compiled, globals(), KeyError)
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()

    call(10_000)
    frames, (counts, blocks) = minidynamo.stats().frames, measure()
    is_telling = sys.platform == "linux" and "ASAN_OPTIONS" not in os.environ  # It delays `free`.
    resident = resident_bytes() if is_telling else 0
    call(1_000_000)
    assert measure()[0] == counts
    assert measure()[1] - blocks < 100
    assert not resident or resident_bytes() - resident < 1 << 20
    assert minidynamo.stats().frames == frames > 3


SOURCE = """
class Model(nn.Linear):
    def forward(self, x, options, then):
        for _ in range(2):
            print(end='')
            x = super().forward(x) * options.gain + TABLE[options.key] + CLOSED()
        options.last = x
        return then(x).tanh(), Options(1, options.key)

@dataclasses.dataclass
class Options:
    gain: float
    key: object

class Key:
    pass

def enclose(tensor):
    return lambda: tensor

KEY = Key()
TABLE, CLOSED = {KEY: torch.ones(2)}, enclose(torch.ones(2))
"""


def all_die(references):
    gc.collect(), gc.collect()  # A cache dies with its code, in the first, and has cycles itself.
    assert [each() for each in references if each() is not None] == []


@pytest.mark.parametrize("backend", ["eager", "aten", "numpy"])
def test_compiled_code_keeps_nothing_of_the_users_alive(backend):
    names = {"torch": torch, "nn": nn, "dataclasses": dataclasses, "__name__": __name__}
    exec(SOURCE, names)
    model, x, options = names["Model"](2, 2), torch.ones(2), names["Options"](2.0, names["KEY"])
    then = eval("lambda x: x + 1", {})
    result, _ = minidynamo.compile(model, backend=backend)(x, options, then)
    result.sum().backward()
    assert minidynamo.stats().graphs
    watched = [model, model.weight, model.weight.grad, model.forward.__code__, x, result, options]
    watched += [then, then.__code__, names["CLOSED"](), *names["TABLE"].values()]
    watched += [names[each] for each in ("Model", "Options", "Key", "KEY", "CLOSED")]
    references = [weakref.ref(each) for each in watched]
    del model, x, options, then, result, _, names, watched
    all_die(references)


@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize("index", [0, 9], ids=["returns", "raises"])
def test_arguments_die_without_the_collector_while_the_function_lives(backend, index):
    def function(layer, x, index, then):
        y = layer(x)
        minidynamo.graph_break()
        return then(y[index])

    compiled = minidynamo.compile(function, backend=backend)
    for _ in ("compiling", "cached"):
        arguments = [nn.Linear(2, 2), torch.ones(2), torch.tensor([index]), lambda y: y * 2]
        references = [weakref.ref(each) for each in (*arguments, arguments[0].weight)]
        gc.disable()
        try:
            try:
                compiled(*arguments)
            except IndexError:
                assert index
            del arguments
            assert [each() for each in references] == [None] * 5
        finally:
            gc.enable()
    assert minidynamo.stats().graphs == 2


def compile_and_drop(count, backend):
    """Names and constants repeat, so that the bounded caches that they fill stop growing."""
    x = torch.ones(4)
    for n in itertools.islice(itertools.cycle(range(20)), count):
        names = {"minidynamo": minidynamo}
        exec(f"def f{n}(x): y = x * {n}; minidynamo.graph_break(); return y + 1", names)
        assert minidynamo.compile(names[f"f{n}"], backend=backend)(x)[0] == n + 1


def memory_in_use():
    for _ in range(4):  # The function, then its cache, its graphs, and their classes.
        gc.collect()
    return sys.getallocatedblocks(), len(linecache.cache)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aten", "numpy"])
def test_compiling_and_dropping_functions_leaves_memory_flat(backend):
    compile_and_drop(40, backend)
    blocks, sources = memory_in_use()
    compile_and_drop(100, backend)
    more_blocks, more_sources = memory_in_use()
    assert minidynamo.stats().graphs == 280
    assert more_sources <= sources and more_blocks - blocks < 1000
