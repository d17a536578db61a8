"""What `torch.optim` does around an update, and the learning rate."""

import importlib
import math
from typing import Any

import numpy
import torch
from torch.optim import Optimizer

from minidynamo.guards.sources import Apply, Source
from minidynamo.tensors import torch_private
from minidynamo.tracer import calls, numbers, reading
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.models.markers import give_up
from minidynamo.tracer.numbers import CHANGING_NUMBERS
from minidynamo.tracer.registry import model, polyfill
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Number, Object, Tensor, Variable

# It is marked as one that Dynamo must not trace. What lies under the marker is plain Python.
polyfill(Optimizer.zero_grad)(vars(Optimizer.zero_grad)["__wrapped__"])


@model(torch_private.TensorBase.requires_grad_)
def set_requires_grad(trace: Trace, tensor: Object, /, requires_grad: bool = True) -> Variable:
    """`zero_grad(set_to_none=False)` turns off what is off."""
    if not isinstance(tensor, Tensor) or tensor.fake.requires_grad or requires_grad:
        raise unsupported("a change of requires_grad")
    return tensor


def is_capturing_a_cuda_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@model(*(method for name, method in vars(Optimizer).items() if name.endswith("_health_check")))
def check_health(trace: Trace, optimizer: Variable, /) -> None:
    """Outside a CUDA graph it only advises on eager's speed."""
    if trace.torch_state.guarded(is_capturing_a_cuda_graph):
        raise unsupported("an optimizer's step while a CUDA graph is captured")


def replace_fused(fused: Any, plain: Any) -> None:
    """`fused=True` asks for one pass over each parameter, which the plain loop becomes. torch's own
    kernel would be compiled anew for each learning rate."""

    @polyfill(fused)
    def update(parameters: list[Any], *args: Any, **options: Any) -> None:
        is_wide = all(each.dtype in (torch.float32, torch.float64) for each in parameters)
        if not is_wide or options["grad_scale"] is not None or options["found_inf"] is not None:
            give_up("a fused optimizer with 16-bit parameters or a GradScaler")
        if "capturable" in options:  # Their counts of steps are on the device.
            options["capturable"] = not all(each.is_cpu for each in parameters)
        plain(parameters, *args, **options)


for _name in ("adam", "adagrad", "sgd"):
    _module = vars(importlib.import_module(f"torch.optim.{_name}"))
    replace_fused(_module[f"_fused_{_name}"], _module[f"_single_tensor_{_name}"])


@model(to_scalar := vars(importlib.import_module("torch.optim.optimizer"))["_to_scalar"])
def read_option(trace: Trace, value: Variable, /) -> Variable:
    """Each update begins with this. A schedule that uses NumPy gives one of NumPy's floats."""
    real = getattr(value, "real", None)
    if not (value.source and isinstance(real, numpy.floating) and math.isfinite(real)):
        return calls.inline(trace, Constant(to_scalar), [value], {})
    reading.type_of(trace, value)
    symbol = numbers.new_symbol(trace, float(real), Apply(float, value.source), is_size=False)
    return Number(symbol.symbolic, float)


def is_in_a_group(source: Source) -> bool:
    """A scheduler may leave a learning rate alone for thousands of steps, and then change it."""
    return any(name.endswith(".param_groups") for name in source.path)


CHANGING_NUMBERS["lr"] = is_in_a_group
