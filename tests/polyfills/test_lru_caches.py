"""A function under `lru_cache` gives, does and counts what it does in eager."""

import functools
import subprocess
import sys

import pytest
import torch
from harness import assert_same

import minidynamo


def compare(program, graphs=None, **options):
    """`program(wrap)` makes its own caches, and returns all that it saw."""
    wrap = functools.partial(minidynamo.compile, backend="eager", **options)
    assert_same(program(wrap), program(lambda function: function))
    assert minidynamo.stats().graphs == graphs if graphs else minidynamo.stats().graphs


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("size", [None, 8, 1, 0])
def test_keywords_and_tuples_on_a_cold_cache(size, typed):
    def program(wrap):
        @functools.lru_cache(size, typed)
        def width(a, b=1, *, names=()):
            return a * b + len(names)

        function = wrap(lambda x: x * width(3, b=2) + width(3, 2) * width(4, names=("a", "b")))
        return [(function(torch.ones(2)), tuple(width.cache_info())) for _ in range(3)]

    compare(program, graphs=None if size == 1 else 1, fullgraph=True)


@pytest.mark.parametrize("size", [None, 3])
def test_sizes_stay_symbolic(size):
    def program(wrap):
        @functools.lru_cache(size)
        def halves(shape, *, parts):
            return {"shape": [shape[0], parts, shape[1] // parts]}

        function = wrap(lambda x: x.reshape(halves(x.shape, parts=2)["shape"]) + 1)
        results = [function(torch.ones(n, 4)) for n in (2, 3, 4, 5, 3, 6, 7, 8, 9, 10, 11, 9)]
        return results, tuple(halves.cache_info())

    compare(program, graphs=2, fullgraph=True)


class Box:
    def __init__(self, *items):
        self.items = items

    def __getitem__(self, at):
        return self.items[at]


@pytest.mark.parametrize("holder", [lambda item: (item,), Box], ids=["tuple", "object"])
@pytest.mark.parametrize("kind", ["assert", "index"])
def test_a_call_behind_a_failure_leaves_the_cache_alone(kind, holder):
    def program(wrap):
        gain = [1]
        scale = functools.cache(lambda n: holder(n * gain[0]))

        def function(index):
            if kind == "assert" and index.max() >= 2:
                raise AssertionError
            return torch.ones(2)[index] * scale(3)[0]

        function = wrap(function)
        with pytest.raises((AssertionError, IndexError)):
            function(torch.tensor([5]))
        unused, gain[0] = tuple(scale.cache_info()), 5
        return unused, function(torch.tensor([1])), tuple(scale.cache_info())

    compare(program)


def test_a_stale_result_is_still_the_result():
    def program(wrap):
        settings = {"scale": 2}
        scaled = functools.cache(lambda n: [n * settings["scale"]])
        function = wrap(lambda x: x * scaled(len(x))[0])
        results = [function(torch.ones(n)) for n in (2, 3, 4)]
        scaled(3)[0] = -1
        results += [function(torch.ones(n)) for n in (3, 5)]
        settings["scale"] = 10
        return results + [function(torch.ones(n)) for n in (6, 4, 7, 2)]

    compare(program)


@pytest.mark.parametrize(
    "use",
    [lambda get, n: get(n).append(1), lambda get, n: get(n), lambda get, n: get(n) is get(n)],
    ids=["written", "returned", "compared"],
)
def test_a_result_is_shared_with_the_cache(use):
    def program(wrap):
        get = functools.cache(lambda n: [n])
        function = wrap(lambda x: (x + 1, use(get, len(x))))
        seen = [(n, function(torch.ones(n))[1]) for n in (2, 3, 4, 3, 4)]
        return [(result, result is get(n), get(n)) for n, result in seen]

    compare(program)


def test_the_function_sees_the_writes_before_it_and_no_later_ones():
    def program(wrap):
        settings = {"scale": 2}
        scaled = functools.cache(lambda n: n * settings["scale"])

        @wrap
        def function(x):
            first = scaled(len(x))
            settings["scale"] += 1
            return x * first + scaled(-len(x))

        return [function(torch.ones(n)) for n in (2, 3, 4, 2)], [scaled(n) for n in range(-4, 5)]

    compare(program)


def test_effects_and_errors_happen_once_and_in_order():
    def program(wrap):
        log = []

        @functools.cache
        def noise(n):
            log.append(n)
            return torch.rand(n) * (1 / (n - 4))

        @wrap
        def function(x):
            log.append("before")
            return x + torch.rand(1) + noise(n=len(x))

        torch.manual_seed(0)
        results = [function(torch.ones(n)) for n in (2, 3, 2, 5, 3)]
        with pytest.raises(ZeroDivisionError):
            function(torch.ones(4))
        return results, log

    compare(program)


def test_a_result_that_is_promised_to_be_constant_is_computed_while_tracing():
    def has_file():
        print("looking")
        return False

    has_file._dynamo_marked_constant = True
    cached = functools.cache(has_file)
    function = minidynamo.compile(lambda x: x + (1 if cached() else 2), fullgraph=True)
    assert function(torch.zeros(())) == function(torch.zeros(())) == 2
    assert cached.cache_info().misses == 1


EINOPS = """
import torch, minidynamo
from einops import rearrange, reduce, repeat

def attend(x):
    x = x[torch.arange(len(x))]  # An op that may raise comes first.
    q = rearrange(x, "b n (h d) -> b h n d", h=2)
    y = rearrange((q @ q.mT).softmax(-1) @ q, "b h n d -> b n (h d)")
    return y + repeat(reduce(x, "b n d -> b d", "mean"), "b d -> b n d", n=x.size(1))

compiled = minidynamo.compile(attend, fullgraph=True)
for x in (torch.randn(2, length, 8) for length in range(3, 15)):
    torch.testing.assert_close(compiled(x), attend(x))
assert minidynamo.stats().graphs == 2
"""


@pytest.mark.slow
def test_einops_at_changing_lengths_from_its_first_call():
    pytest.importorskip("einops")
    subprocess.run([sys.executable, "-c", EINOPS], check=True)
