"""Lazy iterators look at their arguments when the real ones do: at the call."""

import itertools
import math
from itertools import groupby

import pytest
import torch
from harness import assert_same, check

import minidynamo
from minidynamo.tracer import registry

X = torch.ones(2)

OPENERS = """
    cycle(it); accumulate(it); takewhile(bool, it); dropwhile(bool, it); pairwise(it);
    groupby(it);
    zip_longest(it, [1]); tee(zip(it))[1]; islice(it, 2); compress(it, [1, 1]);
    starmap(max, zip(it, it));
    filterfalse(None, it); chain(it); chain.from_iterable(zip(it)); product(it); permutations(it);
    enumerate(it, 5); zip(it); map(abs, it); filter(None, it)
"""
BAD_CALLS = """
    count('a'); count(0, None); islice([1]); islice([1], 'a'); islice([1], 0.5, None);
    tee([1], -1);
    islice([1], 1, 2, 0); tee([1], 2.0); product([1], repeat=-1); product([1], repeat='a');
    repeat(1, 'a'); combinations([1], -1); combinations([1], None); permutations([1], 'a');
    enumerate(3, 'a'); sorted([2, 1], reverse='a'); functools.reduce(max, 3); reversed(3);
    operator.attrgetter(3); operator.methodcaller(3); islice(3, -1); tee(3, 0);
    product(3, repeat=0); min([]); max(1, 2, default=0); list(zip('a', '', strict=True))
"""


def split(text):
    return [each.strip() for each in text.split(";")]


def function_of(source):
    namespace = {**vars(itertools), "Noisy": Noisy, "Logged": Logged}
    exec(f"import functools, operator\n{source}", namespace)
    return namespace["function"]


class Noisy:
    def __init__(self, log):
        self.log = log

    def __iter__(self):
        self.log.append("iter")
        return Countdown(self.log)


class Countdown:
    """It has no `__iter__`, and needs none."""

    def __init__(self, log):
        self.log, self.left = log, 3

    def __next__(self):
        self.log.append("next")
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left


@pytest.mark.parametrize("call", split(OPENERS))
def test_iter_is_called_when_eager_calls_it(call):
    source = f"""
def function(x, log):
    it = Noisy(log)
    made = {call}
    log.append("made")
    return x + len(list(islice(made, 5)))
"""
    check(function_of(source), torch.ones(2), [], calls=1)


@pytest.mark.parametrize("call", split(OPENERS) + split(BAD_CALLS))
def test_a_bad_argument_is_refused_at_the_call(call):
    source = f"""
def function(x, it):
    try:
        {call}
    except (TypeError, ValueError) as error:
        return x + 1, repr(type(error)), error.args
    return x - 1
"""
    compiled = function_of(source)
    got, want = minidynamo.compile(compiled, backend="eager")(X, 3), compiled(X, 3)
    assert_same(got, want)
    assert minidynamo.stats().graphs == 1


def test_a_zip_that_has_ended_still_takes_from_its_first_argument():
    def function(x):
        numbers = iter(range(9))
        pairs = zip(numbers, "ab")
        return x + len(list(pairs)) + len(list(pairs)), next(numbers)

    check(function, X)


def test_groupby_takes_an_object_to_equal_itself():
    def function(x):
        return x * len([key for key, _ in groupby([x, x, x])])

    check(function, X)


def test_a_map_goes_on_after_its_function_has_raised():
    def function(x):
        inverses = map(lambda n: 1 / n, [0, 2, 4])
        try:
            next(inverses)
        except ZeroDivisionError:
            return x * sum(inverses)

    check(function, X)


class Logged:
    def __init__(self, number, log):
        self.number, self.log = number, log

    def __lt__(self, other):
        self.log.append(("<", self.number, other.number))
        return self.number < other.number

    def __eq__(self, other):
        self.log.append(("==", self.number, other.number))
        return self.number == other.number


COMPARISONS = """
    sorted(items); sorted(items, reverse=True); min(items); max(*items); items.remove(items[2]);
    list(groupby(items)); items[1:] < items[2:]; items[:1] == items[3:];
    tuple(items[:1]) == tuple(items[3:]); items[-1] in items
"""


@pytest.mark.parametrize("call", split(COMPARISONS))
def test_items_are_compared_as_often_as_in_eager_and_in_its_order(call):
    source = f"""
def function(x, log):
    items = [Logged(number, log) for number in (1, 2, 5, 1, 4, 3)]
    {call}
    return x + len(items)
"""
    check(function_of(source), X, [], calls=1)


def test_a_nan_is_found_only_by_its_identity():
    def function(x, wanted, numbers):
        return x + (wanted in numbers)

    compiled, nan = minidynamo.compile(function, backend="eager", fullgraph=True), float("nan")
    for args in ((X, nan, [nan]), (X, nan, [float("nan")])):
        assert_same(compiled(*args), function(*args))


def test_an_iterator_that_skips_too_many_items_breaks_the_graph():
    def function(x):
        return x + next(itertools.islice(itertools.count(), 1000, None))

    with minidynamo.config.patch(max_loop_turns=50):
        check(function, X, breaks=None)


def distance(p, q, /):
    return math.hypot(*(a - b for a, b in zip(p, q, strict=True)))


def test_a_polyfill_can_use_a_module(monkeypatch):
    monkeypatch.setitem(registry.POLYFILLS, id(math.dist), distance)
    check(lambda x: x * math.dist((0, 0), (3, 4)) * math.pi, X, fullgraph=True)
