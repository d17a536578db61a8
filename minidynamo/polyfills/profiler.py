"""`record_function`, which labels a block for the profiler, and does nothing while that is off."""

from typing import Any

from torch.autograd.profiler import record_function

from minidynamo.cache.skip_rules import TORCH
from minidynamo.polyfills.primitives import primitive
from minidynamo.tensors import torch_private
from minidynamo.tracer import reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import polyfill
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Variable, new_object


class Label:
    """It exists only in the tracer, so a block with a break in it is entered for real."""


@primitive
def open_label(trace: Trace, /) -> Variable:
    """A graph has no place for a label. So under the profiler, one of the user's ends the graph."""
    is_torchs = trace.frames[-2].program.code.co_filename.startswith(TORCH)
    if not (is_torchs or trace.options.fullgraph):
        if trace.torch_state.guarded(torch_private.is_profiler_enabled):
            trace.break_guards.append(
                trace.torch_state.guards[(torch_private.is_profiler_enabled,)]
            )
            raise Unsupported(Break.REQUESTED, "record_function() labels a block for the profiler")
    return new_object(Label)


@primitive
def close_label(trace: Trace, label: Variable, /) -> None:
    if reading.type_of(trace, label) is not Label:
        raise Unsupported(Break.SEQUEL, "a record_function() that began before this graph ends")


@polyfill(record_function.__enter__)
def enter(self: Any) -> Any:
    self.record = open_label()
    return self


@polyfill(record_function.__exit__)
def leave(self: Any, *exception: Any) -> None:
    close_label(self.record)
    self.record = None
