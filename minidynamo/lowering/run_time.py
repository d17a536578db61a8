"""The little that runs around a compiled graph on every call (PyTorch: `runtime_wrappers.py`)."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from minidynamo import events
from minidynamo.events.lowering import RanEagerly
from minidynamo.tensors import global_state, torch_private
from minidynamo.tensors.metadata import Metadata

Function = Callable[..., Any]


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


def adopt_history(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    """Give an input that was written in place the history of an alias of it.

    A copy of memory onto itself stores nothing, and so what is saved of it stays valid.
    """
    with torch_private.preserving_version(tensor):
        tensor.copy_(alias)
    tensor.grad_fn  # noqa: B018  A view notes the version at which this was last worked out.


def unless_inputs_overlap(
    compiled: Function, original: Function, tensors: dict[int, Metadata], written: set[int]
) -> Function:
    """A functional graph assumes that writing one input changes no other. Check that it is so."""
    pick = operator.itemgetter(*tensors)
    is_written = [position in written for position in tensors]
    is_symbolic = any(each.is_symbolic for each in tensors.values())
    known_spans = [] if is_symbolic else [_span(each) for each in tensors.values()]
    address_of = torch.Tensor.data_ptr

    def run(*inputs: Any) -> Any:
        chosen = pick(inputs)
        spans = map(_span_of_tensor, chosen) if is_symbolic else known_spans
        end = written_end = 0
        for start, span, writes in sorted(zip(map(address_of, chosen), spans, is_written)):  # noqa: B905
            if start < (end if writes else written_end):
                events.emit(RanEagerly("an input that is written shares memory with another"))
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


def specialised_on_inputs(
    lower_for: Callable[[Sequence[Any]], Function], examples: Any
) -> Function:
    """For a graph that comes without guards: lower it again for each kind of input."""
    lowered: dict[Any, Function] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        return repr(value)

    def find(inputs: Sequence[Any]) -> Function:
        state = *global_state.snapshot(), torch.is_inference_mode_enabled()
        key = tuple(itertools.chain(state, map(describe, inputs)))
        if key not in lowered:
            lowered[key] = lower_for(inputs)
        return lowered[key]

    if not any(isinstance(each, torch.SymInt | torch.SymFloat) for each in examples):
        find(examples)
    return lambda *inputs: find(inputs)(*inputs)
