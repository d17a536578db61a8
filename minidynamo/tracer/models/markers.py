"""minidynamo's own functions: the markers, and compiled callables."""

import torch

from minidynamo import _runtime, markers
from minidynamo.cache.skip_rules import TORCH
from minidynamo.tracer import calls, objects, reading
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Object, Variable


@model(markers.graph_break)
def graph_break(trace: Trace, /) -> None:
    raise Unsupported(Break.REQUESTED, "graph_break() was called")


@model(markers.is_compiling, torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
def is_compiling(trace: Trace, /) -> bool:
    """torch's own code is told no: what it does when compiling is for Dynamo, and differs."""
    codes = (frame.program.code for frame in reversed(trace.frames))
    asker = next((code for code in codes if not code.co_name.endswith("_compiling")), None)
    return asker is None or not asker.co_filename.startswith(TORCH)


@model(_runtime.Hooked.__call__)
def call_hooked(trace: Trace, hooked: Object, /, *args: Variable, **kwargs: Variable) -> Variable:
    """A compiled function is inlined like any other. A disabled one is a break."""
    if reading.is_none(trace, objects.field(trace, hooked, "_compiler") or NONE):
        raise Unsupported(Break.REQUESTED, "a function is excluded by minidynamo.disable")
    return calls.call(trace, objects.field(trace, hooked, "_function") or NONE, list(args), kwargs)


def give_up(what: str, /) -> None:
    """In a polyfill: break the graph, so that the real function runs instead."""


@model(give_up)
def break_in_a_polyfill(trace: Trace, what: str, /) -> None:
    raise unsupported(what)
