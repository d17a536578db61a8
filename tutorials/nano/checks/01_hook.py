"""The checks for step 1, the hook."""

import random
import sys
from pathlib import Path
from types import SimpleNamespace

import torch.nn.functional as F
from torch import nn

from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import ResumePoint

sys.path.append(str(Path(__file__).parent))

from nano_checking import matrix, number, same


def replacing(nano, rewritten, guards=lambda call: []):
    """A Compiler that puts `rewritten` in the place of each frame, and a list of what it saw."""
    seen = []

    def convert(cache, call):
        seen.append((cache, call))
        return nano.CacheEntry(guards(call), rewritten)

    return nano.Compiler(convert), seen


def check_replaces_a_frame(nano):
    def add(x, y=3):
        return x + y

    compiler, seen = replacing(nano, lambda call: call.values[0] * call.values[1])
    hooked = nano.hook(add, compiler)
    for _ in range(3):
        x, y = matrix(), number()
        same(hooked(x, y=y), x * y, "the result of `rewritten`, which multiplies,")
        same(add(x, y), x + y, "the result outside the hook")
    assert len(seen) == 1, f"one entry fits all three calls, but convert ran {len(seen)} times"
    cache, call = seen[0]
    assert call.function is add, f"the Call's function is {call.function!r}"
    assert cache.program is decode(add.__code__), "the cache's program is not the decoded code"
    assert cache.point == ResumePoint(0, ("x", "y")), f"the cache's point is {cache.point}"
    again = compiler.cache_for(cache, add.__code__)
    assert again is cache, "`cache_for` must return a CodeCache as it is"


def check_sees_each_frame(nano):
    def inner(x):
        return F.relu(x) + 1

    def outer(x):
        return inner(x) * inner(-x)

    compiler, seen = replacing(nano, None)
    x = matrix()
    same(nano.hook(outer, compiler)(x), outer(x), "the result when `rewritten` is None")
    names = [call.function.__name__ for _, call in seen]
    assert names == ["outer", "inner"], f"each code should be converted once, but we saw {names}"
    assert seen[0][0].siblings is not seen[1][0].siblings, "two functions share their `siblings`"

    compiler, seen = replacing(nano, None)
    module = nn.Linear(x.shape[1], 2)
    same(nano.hook(module, compiler)(x), module(x), "the result of a module")
    names = [call.function.__qualname__ for _, call in seen]
    assert names == ["Linear.forward"], f"a module's root code is its forward's, but we saw {names}"


def check_picks_an_entry(nano):
    def guards(first):
        is_like_first = SimpleNamespace(holds=lambda call: call.values == first.values)
        return [SimpleNamespace(holds=lambda call: True), is_like_first]

    compiler, seen = replacing(nano, lambda call: "rewritten", guards)
    hooked = nano.hook(lambda n: "Python", compiler)
    values = random.sample(range(1000), nano.RECOMPILE_LIMIT + 2)
    for count, value in enumerate(values[:-2], 1):
        same(hooked(value), "rewritten", "the result for a new value")
        assert len(seen) == count, "an entry was used although one of its guards did not hold"
    for value in values[-2:]:
        same(hooked(value), "Python", "the result when there are RECOMPILE_LIMIT entries")
    for value in values[:-2]:
        same(hooked(value), "rewritten", "the result for a value that has an entry")
    assert len(seen) == nano.RECOMPILE_LIMIT, "convert ran although an entry fitted"
