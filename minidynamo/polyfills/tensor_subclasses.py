"""A subclass of `Parameter` that only adds attributes and methods is an ordinary input."""

from typing import Any

import torch
from torch.nn import Parameter

from minidynamo.guards.checks import has_type, is_exactly
from minidynamo.guards.sources import Apply, Known, Source, lookup
from minidynamo.tensors import refusal
from minidynamo.tracer.kinds import KINDS, Kind
from minidynamo.tracer.tensor_inputs import read_metadata
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Variable


def is_plain(cls: type) -> bool:
    """Whether ops treat its tensors as parameters. tracer/patches.py sees to its operators."""
    own = (name for base in cls.__mro__ if base not in Parameter.__mro__ for name in vars(base))
    shared = [name for name in own if hasattr(Parameter, name) and not name.startswith("__")]
    names = ("__torch_dispatch__", "__torch_function__", "__getattribute__", *shared)
    return all(lookup(cls, name) is lookup(Parameter, name) for name in names)


def read_subclass(trace: Trace, real: Any, source: Source) -> Variable | None:
    if id(real) in trace.objects or not is_plain(type(real)) or refusal(real):
        return None
    trace.guard(has_type(source, type(real)))
    trace.guard(is_exactly(Apply(is_plain, Known(type(real))), True))
    trace.torch_state.guard_entry()
    trace.objects[id(real)] = read_metadata(trace, real, source)
    return trace.objects[id(real)]


KINDS[torch.Tensor] = Kind(read_subclass)
