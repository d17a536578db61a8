"""Run a random program compiled and in eager, and compare all that it could see afterwards."""

import contextlib
import io
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from comparer import EXACT, Snapshot, assert_same
from fuzz.fixed import Slots

import minidynamo
from minidynamo import events
from minidynamo.events.tracing import Fallback, GraphCaptured

FILENAME = "<program>"
PRELUDE = compile(Path(__file__).with_name("prelude.py").read_text(), "<prelude>", "exec")
STATE = "G LOG TABLE KEPT ORDERED COUNTS QUEUE LAYER SLOTS PROXY tick".split()


class State(Snapshot):
    """Each side has its own functions, so these are told by what they hold. ATen computes both
    sides, so no stride may differ."""

    def parts_of(self, value):
        match value:
            case types.FunctionType():
                return {" closure": tuple(map(contents_of, value.__closure__ or ()))}
            case torch.nn.Module():
                return {".training": value.training, ".total": value.total}
            case Slots():
                return {".first": getattr(value, "first", None)}
            case None | int() | str():
                return None
        parts = super().parts_of(value)
        return getattr(value, "__dict__", {}) if parts is None else parts

    def strides_of(self, tensor):
        return tensor.stride()


def contents_of(cell):
    try:
        return cell.cell_contents
    except ValueError:
        return "empty"


def observe(code, backend=None):
    """What each call returned or raised, what it printed, and the state that it left."""
    names = {"__name__": "program"}
    exec(PRELUDE, names)
    exec(code, names)
    function = names["function"]
    if backend:
        function = minidynamo.compile(function, backend=backend, dynamic=names["DYNAMIC"])
    calls = []

    def call(*arguments):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                result = function(*arguments)
            except minidynamo.MinidynamoError:
                raise
            except Exception as error:
                result = error
        state = {name: names[name] for name in STATE}
        state |= {"arguments": arguments, "result": result, "shared": names["Box"].shared}
        state |= {"printed": printed.getvalue(), "grad mode": torch.is_grad_enabled()}
        calls.append(State(state))
        names["KEPT"].clear()

    torch.default_generator.manual_seed(0)
    with torch.enable_grad(), mock.patch.object(sys, "unraisablehook", lambda _: None):
        names["main"](call)
    return [*calls, {"random stream": torch.rand(1).item()}]


def compare(source, backend="eager"):
    """Assert that the program does the same both ways. Return how many graphs it compiled."""
    code = compile(source, FILENAME, "exec")
    wanted = observe(code)
    minidynamo.reset()
    # The limit is not what is tested here, and a helper in a loop could reach it.
    with minidynamo.config.patch(strict=True, recompile_limit=100):
        got = observe(code, backend)
    assert_same(got, wanted, "call", EXACT)
    assert not events.counts[Fallback], "a frame fell back to eager"
    assert events.counts[GraphCaptured], "no graph was captured"
    return events.counts[GraphCaptured]
