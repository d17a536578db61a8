"""Lazy iterators look at their arguments when the real ones do: at the call."""

import itertools
from itertools import groupby

import pytest
import torch
from harness import assert_same, check

import minidynamo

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
    operator.attrgetter(3); operator.methodcaller(3); tee(3, 0); product(3, repeat=0)
"""


def split(text):
    return [each.strip() for each in text.split(";")]


def function_of(source):
    namespace = {**vars(itertools), "Noisy": Noisy}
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

    check(function, X, graphs=None, breaks=None)


def test_groupby_takes_an_object_to_equal_itself():
    def function(x):
        return x * len([key for key, _ in groupby([x, x, x])])

    check(function, X)
