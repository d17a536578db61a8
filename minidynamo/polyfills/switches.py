"""The C functions behind `torch.autocast` and `torch.inference_mode`."""

from typing import Any

import torch

from minidynamo.tensors import enter_inference_mode, exit_inference_mode
from minidynamo.tensors.global_state import (
    AUTOCAST_CACHE,
    GRAD_MODE,
    Switch,
    autocast_dtype,
    autocast_enabled,
)
from minidynamo.tracer import data
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Object, Variable, new_object


@model(torch.set_autocast_enabled)
def set_autocast_enabled(trace: Trace, device: str, enabled: bool, /) -> None:
    data.run(trace, trace.torch_state.guarded, torch.get_autocast_dtype, device)
    trace.torch_state.set(autocast_enabled(device), enabled)


@model(torch.set_autocast_dtype)
def set_autocast_dtype(trace: Trace, device: str, dtype: torch.dtype, /) -> None:
    trace.torch_state.set(autocast_dtype(device), dtype)


@model(torch.set_autocast_cache_enabled)
def set_autocast_cache_enabled(trace: Trace, enabled: bool, /) -> None:
    trace.torch_state.set(AUTOCAST_CACHE, enabled)


def autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def set_autocast_nesting(depth: int) -> None:
    difference = depth - autocast_nesting()
    for _ in range(abs(difference)):
        (torch.autocast_increment_nesting if difference > 0 else torch.autocast_decrement_nesting)()


AUTOCAST_NESTING = Switch(autocast_nesting, set_autocast_nesting)


def register_nesting(function: Any, change: int) -> None:
    @model(function)
    def nest(trace: Trace, /) -> int:
        trace.torch_state.set(AUTOCAST_NESTING, AUTOCAST_NESTING.get() + change)
        trace.torch_state.in_graph.pop(AUTOCAST_NESTING, None)  # No op depends on it.
        return AUTOCAST_NESTING.get()


register_nesting(torch.autocast_increment_nesting, 1)
register_nesting(torch.autocast_decrement_nesting, -1)


@model(torch.clear_autocast_cache)
def clear_autocast_cache(trace: Trace, /) -> None:
    state = trace.torch_state
    state.set(GRAD_MODE, GRAD_MODE.get())  # It counts as setting a switch.
    torch.clear_autocast_cache()
    state.clears_autocast_cache = state.graph_must_clear_cache = True


# Inference mode is a C++ object, which cannot be rebuilt: a `with` block must end in its graph.


@model(torch._C._InferenceMode)
def new_inference_mode(trace: Trace, enabled: bool, /) -> Variable:
    if not enabled:
        raise unsupported("inference_mode(False)")
    return new_object(torch._C._InferenceMode)


@model(torch._C._InferenceMode.__dict__["__enter__"].__func__)
def enter(trace: Trace, mode: Object, /) -> None:
    state = trace.torch_state
    if mode.source:
        raise unsupported("an inference mode from outside")
    state.set(GRAD_MODE, GRAD_MODE.get())
    state.bring_graph_up_to_date()
    token = trace.graph.add("call_function", enter_inference_mode, (True,), {}, None)
    state.inference_modes.append((mode, token, GRAD_MODE.get()))
    state.set(GRAD_MODE, False)
    state.in_graph[GRAD_MODE] = False


@model(torch._C._InferenceMode.__dict__["__exit__"].__func__)
def leave(trace: Trace, mode: Object, /, *exception: Variable) -> None:
    state = trace.torch_state
    if not state.inference_modes or state.inference_modes[-1][0] is not mode:
        raise unsupported("leaving an inference mode that began before this graph")
    _, token, grad_mode = state.inference_modes.pop()
    trace.graph.add("call_function", exit_inference_mode, (token,), {}, None)
    state.set(GRAD_MODE, grad_mode)
    state.in_graph[GRAD_MODE] = grad_mode


@model(torch.is_inference_mode_enabled)
def is_inference_mode_enabled(trace: Trace, /) -> bool:
    trace.torch_state.guard_entry()
    return bool(trace.torch_state.inference_modes) or torch.is_inference_mode_enabled()
