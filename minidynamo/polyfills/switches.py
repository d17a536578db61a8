"""The switches behind `torch.device`, `set_default_device` and `sdpa_kernel`.

As with autocast, torch's Python is inlined down to the C functions that get and set them. These
only decide which ATen ops a call becomes, so a lowered graph has no trace of them.
"""

from typing import Any

import torch

from minidynamo.tensors import torch_private
from minidynamo.tensors.global_state import ATTENTION_BACKENDS, DEFAULT_DEVICES, Switch
from minidynamo.tensors.torch_private import DeviceContext
from minidynamo.tracer import attributes, calls, data, iteration, objects, reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Object, Tensor, Variable


def register_switch(switch: Switch) -> None:
    @model(switch.getter)
    def get(trace: Trace, /) -> Any:
        return trace.torch_state.guard_switch(switch)

    @model(switch.setter)
    def set_(trace: Trace, value: Any, /) -> None:
        trace.torch_state.set(switch, tuple(value) if type(value) is list else value)


for _switch in ATTENTION_BACKENDS:
    register_switch(_switch)


@model(torch_private.getter("sdp_priority_order"))
def get_priority(trace: Trace, /) -> list[int]:
    return list(trace.torch_state.guard_switch(ATTENTION_BACKENDS[-1]))


# A default device is a mode on torch's stack of function modes. Only its device matters.


def devices(trace: Trace) -> tuple[torch.device, ...]:
    trace.torch_state.guard_entry()
    return DEFAULT_DEVICES.get()


@model(*methods(torch.device, "__enter__"))
def enter(trace: Trace, device: torch.device, /) -> torch.device:
    if device.type == "meta":
        raise Unsupported(Break.TENSOR_KIND, "a tensor on the meta device is not traced")
    trace.torch_state.set(DEFAULT_DEVICES, (*devices(trace), device))
    return device


@model(*methods(torch.device, "__exit__"))
def leave(trace: Trace, device: torch.device, /, *exception: Variable) -> None:
    pop_mode(trace)


@model(torch_private.push_function_mode)
def push_mode(trace: Trace, mode: Object, /) -> None:
    if mode.cls is not DeviceContext:
        raise Unsupported(Break.UNKNOWN_CALL, "a torch function mode must see every op")
    enter(trace, data.to_python(trace, attributes.get_attribute(trace, mode, "device")))


@model(torch_private.function_mode_at)
def mode_at(trace: Trace, index: int, /) -> Variable:
    if not 0 <= index < len(devices(trace)):
        raise Unsupported(Break.RAISES, "there is no such mode")
    return calls.call(trace, Constant(DeviceContext), [Constant(devices(trace)[index])])


@model(torch_private.pop_function_mode)
def pop_mode(trace: Trace, /) -> Variable:
    mode = mode_at(trace, len(devices(trace)) - 1)
    trace.torch_state.set(DEFAULT_DEVICES, devices(trace)[:-1])
    return mode


@model(torch_private.has_function_mode)
def has_mode(trace: Trace, /) -> bool:
    return bool(devices(trace))


@model(torch.overrides.handle_torch_function)
def call_below_modes(
    trace: Trace, function: Variable, relevant: Variable, /, *args: Variable, **kwargs: Variable
) -> Variable:
    """A default device passes on each call that has a tensor, and is off while that runs."""
    overrides_torch_functions(trace, *iteration.all_items(trace, relevant))
    if not (before := devices(trace)):
        raise Unsupported(Break.RAISES, "nothing has a __torch_function__")
    trace.torch_state.set(DEFAULT_DEVICES, ())
    try:
        return calls.call(trace, function, list(args), kwargs)
    finally:
        trace.torch_state.set(DEFAULT_DEVICES, before)


@model(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic)
def overrides_torch_functions(trace: Trace, /, *given: Variable) -> bool:
    for value in (reading.read(trace, each) for each in given):
        if not isinstance(value, Tensor):
            if objects.class_attribute(trace, value.cls, "__torch_function__"):
                raise Unsupported(Break.TENSOR_KIND, "__torch_function__ must see this call")
    return bool(devices(trace) and given)


@model(torch.overrides.has_torch_function)
def any_in_sequence(trace: Trace, given: Variable, /) -> bool:
    return overrides_torch_functions(trace, *iteration.all_items(trace, given))
