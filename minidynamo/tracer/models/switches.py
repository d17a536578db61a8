"""The C functions that get torch's switches, and set grad mode. `torch_state` keeps track."""

from typing import Any

import torch

from minidynamo.tensors.global_state import (
    GRAD_MODE,
)
from minidynamo.tracer import data
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace


def register_getter(getter: Any) -> None:
    @model(getter)
    def get(trace: Trace, /, *args: Any) -> Any:
        trace.torch_state.guard_entry()
        return data.run(trace, trace.torch_state.guarded, getter, *args)


for _name in """is_grad_enabled is_autocast_enabled get_autocast_dtype is_autocast_cache_enabled
    get_default_dtype _get_tracing_state _is_tracing _is_torch_function_mode_enabled
    _len_torch_function_stack _len_torch_dispatch_stack _are_functorch_transforms_active
    _get_deterministic_algorithms _get_float32_matmul_precision _get_cudnn_enabled
    _get_mkldnn_enabled get_num_threads is_anomaly_enabled _get_default_device""".split():
    register_getter(getattr(torch._C, _name))


@model(torch._C._set_grad_enabled)
def set_grad_enabled(trace: Trace, enabled: bool, /) -> None:
    trace.torch_state.set(GRAD_MODE, enabled)
