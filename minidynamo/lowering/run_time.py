"""The little that runs around a compiled graph on every call (PyTorch: `runtime_wrappers.py`)."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from minidynamo import events
from minidynamo.events.lowering import RanEagerly
from minidynamo.lowering.graphs import Function
from minidynamo.lowering.recording import Recording
from minidynamo.tensors import torch_private
from minidynamo.tensors.fake_tensor import Metadata


def without_grad(function: Function) -> Function:
    """For a caller that has grad mode on."""
    set_grad_enabled = torch_private.set_grad_enabled

    def run(*args: Any, **kwargs: Any) -> Any:
        set_grad_enabled(False)
        try:
            return function(*args, **kwargs)
        finally:
            set_grad_enabled(True)

    return run


def inside(context: Callable[[], Any], function: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return run


def unless_inputs_overlap(compiled: Function, recording: Recording) -> Function:
    """A functional graph assumes that writing one input changes no other. Check that it is so."""
    tensors, original = recording.inputs, recording.graph_module.forward
    if not recording.written_inputs() or len(tensors) == 1:
        return compiled
    pick = operator.itemgetter(*(each.position for each in tensors))
    is_written = [each.memory.is_written for each in tensors]
    is_symbolic = any(each.fake.metadata.is_symbolic for each in tensors)
    known_spans = [] if is_symbolic else [_span(each.fake.metadata) for each in tensors]
    address_of = torch.Tensor.data_ptr

    def run(*inputs: Any) -> Any:
        chosen = pick(inputs)
        spans = map(_span_of_tensor, chosen) if is_symbolic else known_spans
        end = written_end = 0
        for start, span, writes in sorted(zip(map(address_of, chosen), spans, is_written)):  # noqa: B905
            if start < (end if writes else written_end):
                events.emit(RanEagerly("an input that is written shares memory with another"))
                if recording.graph_module.meta.get("inputs_at_risk"):  # They were not saved.
                    raise ValueError("the segment has to run uncompiled")
                return original(*inputs)
            if start + span > end:
                end = start + span
            if writes:
                written_end = start + span
        return compiled(*inputs)

    return run


def _span(metadata: Metadata) -> int:
    return metadata.extent() * metadata.dtype.itemsize if metadata.numel else 0


def _span_of_tensor(tensor: torch.Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else _span(Metadata.of(tensor))
