"""Run code both ways and compare all that can be observed: value, output and exception."""

import contextlib
import copy
import io
import random

import numpy as np
import torch
from comparer import assert_same

import minidynamo
from minidynamo import events
from minidynamo.events.tracing import Fallback, GraphBreak, GraphCaptured


def observe(function, *args, **kwargs):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            value = function(*args, **kwargs)
        except minidynamo.MinidynamoError:
            raise
        except Exception as error:
            value = error
    return {"value": value, "stdout": printed.getvalue(), "arguments": args}


def check(function, *args, graphs=1, breaks=0, backend="eager", calls=2, raises=False, **options):
    """Compare calls of `function`, compiled and not, each side on its own copy of the arguments.

    `graphs` and `breaks` are what the first call must compile; None means at least one.
    """
    compiled = minidynamo.compile(function, backend=backend, **options)
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    for call in range(calls):
        with events.recording() as record:
            got = observe(compiled, *ours)
        want = observe(function, *theirs)
        assert raises or not isinstance(want["value"], Exception), repr(want["value"])
        assert_same(got, want)
        assert not of_kind(record, Fallback)
        if call == 0:
            first = record
    reasons = "\n".join(map(str, of_kind(first, GraphBreak)))
    for kind, expected in ((GraphBreak, breaks), (GraphCaptured, graphs)):
        count = len(of_kind(first, kind))
        assert count >= 1 if expected is None else count == expected, (kind, count, reasons)
    return first


def of_kind(record, kind):
    return [event for event in record if isinstance(event, kind)]


def collect(programs):
    """A decorator that adds a function to a list, for `parametrize`."""
    return lambda function: programs.append(function) or function


def name_of(function):
    return function.__name__


class Graphs(list):
    """A backend that remembers what it was given."""

    def __call__(self, graph, example_inputs):
        self.append(graph)
        return graph.forward

    __hash__ = object.__hash__
    __eq__ = object.__eq__
