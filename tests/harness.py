"""Run code both ways and compare all that can be observed: value, output and exception."""

import contextlib
import copy
import inspect
import io
import random
import traceback

import numpy as np
import torch

import minidynamo
from minidynamo import events
from minidynamo.events.tracing import Fallback, GraphBreak, GraphCaptured

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float64: 1e-9}


def assert_same(got, want, where="result"):
    assert type(got).__name__ == type(want).__name__, f"{where}: {type(got)} for {type(want)}"
    if isinstance(want, torch.Tensor):
        tolerance = TOLERANCE.get(want.dtype)
        assert got.requires_grad == want.requires_grad, f"{where}: requires_grad differs"
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda m: f"{where}: {m}"
        )
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6, err_msg=where)
    elif isinstance(want, dict):
        assert list(got) == list(want), f"{where}: keys {list(got)} for {list(want)}"
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{where}: {len(got)} items for {len(want)}"
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(want, float):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6, err_msg=where)
    elif isinstance(want, BaseException):
        assert_same(describe(got), describe(want), where)
    elif type(want).__eq__ is object.__eq__ and is_instance(want):
        assert_same(vars(got), vars(want), f"vars({where})")
    else:
        assert got == want, f"{where}: {got!r} for {want!r}"


def is_instance(value):
    return hasattr(value, "__dict__") and not (inspect.isroutine(value) or inspect.isclass(value))


def describe(error):
    """An exception's type, text, traceback and chain."""
    if error is None:
        return None
    lines = [(each.name, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    inner = [describe(each) for each in getattr(error, "exceptions", ())]
    chain = describe(error.__cause__), describe(error.__context__), error.__suppress_context__
    return type(error).__name__, str(error), lines, chain, inner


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
