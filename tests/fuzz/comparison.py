"""Run a random program compiled and in eager, and compare all that it could see afterwards."""

import collections
import contextlib
import io
import sys
import types
from pathlib import Path
from unittest import mock

import torch

import minidynamo
from minidynamo import events
from minidynamo.events.tracing import Fallback, GraphCaptured

FILENAME = "<program>"
PRELUDE = compile(Path(__file__).with_name("prelude.py").read_text(), "<prelude>", "exec")
STATE = "G LOG TABLE KEPT ORDERED COUNTS QUEUE LAYER SLOTS PROXY tick".split()


def snapshot(value, seen):
    """`value` as plain data. An object or a storage that was met before is told by its number."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, tuple):
        return tuple(snapshot(each, seen) for each in value)
    if id(value) in seen:
        return f"object {seen[id(value)][0]}"
    seen[id(value)] = len(seen), value
    match value:
        case torch.Tensor():
            storage = seen.setdefault(("storage", value.untyped_storage().data_ptr()), (len(seen),))
            parts = repr((value.tolist(), value.dtype, value.stride(), value.requires_grad))
            parts = parts, storage
        case list() | collections.deque():
            parts = tuple(value)
        case dict():
            parts = tuple(value.items())
        case set():
            parts = tuple(sorted(value))
        case types.FunctionType():
            parts = tuple(map(contents_of, value.__closure__ or ()))
        case BaseException():
            chain = value.__cause__, value.__context__, value.__suppress_context__
            parts = value.args, tuple(lines_of(value.__traceback__)), chain
        case torch.nn.Module():
            parts = value.training, value.total
        case _:
            parts = getattr(value, "__dict__", None) or getattr(value, "first", None)
    return type(value).__name__, snapshot(parts, seen)


def contents_of(cell):
    try:
        return cell.cell_contents
    except ValueError:
        return "empty"


def lines_of(traceback):
    while traceback:
        code = traceback.tb_frame.f_code
        if code.co_filename in (FILENAME, "<prelude>"):
            yield code.co_name, traceback.tb_lineno
        traceback = traceback.tb_next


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
        seen = {}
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
        calls.append({name: snapshot(value, seen) for name, value in state.items()})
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
    for number, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        for name in theirs:
            both = f"compiled: {ours[name]}\neager:    {theirs[name]}"
            assert ours[name] == theirs[name], f"{name} differs\nin call {number}\n{both}"
    assert not events.counts[Fallback], "a frame fell back to eager"
    assert events.counts[GraphCaptured], "no graph was captured"
    return events.counts[GraphCaptured]
