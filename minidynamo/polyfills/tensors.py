"""The parts of torch that are no ops: what its Python asks, and its switches."""

from typing import Any

import torch
from torch import linalg
from torch.autograd.function import Function
from torch.distributions import constraints

from minidynamo import plugins
from minidynamo.polyfills.primitives import give_up
from minidynamo.tensors import global_state, torch_private
from minidynamo.tensors.global_state import GRAD_MODE, Switch
from minidynamo.tracer import data, iteration, reading, tensor_ops
from minidynamo.tracer.breaks import Break, Restart, Unsupported, unsupported
from minidynamo.tracer.models.tensors import traceable
from minidynamo.tracer.registry import methods, model, model_of_each, polyfill, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Object, Variable, new_object, new_tuple


@model(torch.Tensor.__iter__)
def iterate(trace: Trace, tensor: Object, /) -> Variable:
    rows = tensor_ops.record(trace, torch.Tensor.unbind, [tensor, Constant(0)], {})
    return iteration.get_iterator(trace, rows)


@model(*methods(torch_private.TensorBase, "type"))
def convert(trace: Trace, tensor: Object, dtype: Any = None) -> Any:
    if dtype is None:
        return traceable(tensor).fake.type()
    if type(dtype) is type(torch.FloatTensor) and not (dtype.is_cuda or dtype.is_sparse):
        arguments = [tensor, Constant("cpu"), Constant(dtype.dtype)]
        return tensor_ops.record(trace, torch.Tensor.to, arguments, {})
    if not isinstance(dtype, torch.dtype):
        raise unsupported("Tensor.type() with a legacy tensor type")
    return tensor_ops.record(trace, torch.Tensor.to, [tensor, Constant(dtype)], {})


@polyfill(*methods(torch_private.TensorBase, "new"))
def new(self: Any, *sizes: Any) -> Any:
    """Only the forms that take sizes. A plain tuple would be data."""
    if len(sizes) == 1 and type(sizes[0]) is torch.Size:
        return self.new_empty(sizes[0])
    if not all(type(each) is int for each in sizes):
        give_up("Tensor.new() of data")
    return self.new_empty(sizes or (0,))


@polyfill(torch_private.infer_size)
def infer_size(first: Any, second: Any, /) -> Any:
    if type(first) is not torch.Size or type(second) is not torch.Size:
        give_up("broadcasting what is not a torch.Size")
    return torch.broadcast_shapes(first, second)


@polyfill(type(constraints.positive_definite).check)
def is_positive_definite(self: Any, value: Any) -> Any:
    """The real one branches on tensors: whether all the matrices are square, and symmetric."""
    if value.size(-1) != value.size(-2):
        give_up("asking if a matrix that is not square is positive definite")
    is_symmetric = value.isclose(value.mT, atol=1e-6).all(-2).all(-1)
    return is_symmetric.where(~is_symmetric.all(), linalg.cholesky_ex(value).info == 0)


@polyfill(*torch_private.VALIDATORS)
def are_valid(valid: Any, message: str) -> Any:
    """The real one makes a bool of it, and so hides that the branch on it only raises."""
    return valid.all()


pure(torch.promote_types, torch.can_cast, torch.cuda.is_available, torch.cuda.device_count)
pure(*torch_private.PURE_FUNCTIONS)


@model(torch_private.log_api_usage)
def log_api_usage(trace: Trace, event: str, /) -> None:
    pass


@model(torch.Size)
def new_size(trace: Trace, sizes: Variable | None = None, /) -> Variable:
    items = iteration.all_items(trace, sizes) if sizes else []
    if not all(reading.type_of(trace, item) is int for item in items):
        raise unsupported("a torch.Size of what is not an int")
    return new_tuple(items, torch.Size)


@model(*(each.__getattr__ for each in torch_private.OP_FINDERS))
def find_operator(trace: Trace, owner: Variable, name: str, /) -> None:
    """`torch.ops` makes each attribute on first use. Let it, and then it is one like any other."""
    real = reading.read(trace, owner).real
    if hasattr(real, name) and name in vars(real):
        raise Restart
    raise Unsupported(Break.RAISES, f"torch.ops has no {name}")


@model_of_each(torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
def run_backward(function: Any, trace: Trace, /, *args: Variable, **kwargs: Variable) -> None:
    name = "autograd.grad" if function is torch.autograd.grad else "backward"
    raise Unsupported(Break.AUTOGRAD, f"{name}() runs between graphs, as it does in torch.compile")


# The C functions behind `torch.autocast`


@model(torch.set_autocast_enabled)
def set_autocast_enabled(trace: Trace, device: str, enabled: bool, /) -> None:
    data.run(trace, trace.torch_state.guarded, torch.get_autocast_dtype, device)
    trace.torch_state.set(global_state.autocast_enabled(device), enabled)


@model(torch.set_autocast_dtype)
def set_autocast_dtype(trace: Trace, device: str, dtype: torch.dtype, /) -> None:
    trace.torch_state.set(global_state.autocast_dtype(device), dtype)


@model(torch.set_autocast_cache_enabled)
def set_autocast_cache_enabled(trace: Trace, enabled: bool, /) -> None:
    trace.torch_state.set(global_state.AUTOCAST_CACHE, enabled)


def autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def set_autocast_nesting(depth: int) -> None:
    difference = depth - autocast_nesting()
    for _ in range(abs(difference)):
        (torch.autocast_increment_nesting if difference > 0 else torch.autocast_decrement_nesting)()


AUTOCAST_NESTING = Switch(autocast_nesting, set_autocast_nesting)


@model_of_each(torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
def nest(function: Any, trace: Trace, /) -> int:
    trace.torch_state.set(AUTOCAST_NESTING, AUTOCAST_NESTING.get())  # It is undone afterwards.
    trace.torch_state.in_graph.pop(AUTOCAST_NESTING, None)  # No op depends on it.
    return function()


@model(torch.clear_autocast_cache)
def clear_autocast_cache(trace: Trace, /) -> None:
    state = trace.torch_state
    state.set(GRAD_MODE, GRAD_MODE.get())  # It counts as setting a switch.
    torch.clear_autocast_cache()
    state.clears_autocast_cache = state.graph_must_clear_cache = True


# Inference mode is a C++ object, which cannot be rebuilt: a `with` block must end in its graph.


@model(torch_private.InferenceMode)
def new_inference_mode(trace: Trace, enabled: bool, /) -> Variable:
    if not enabled:
        raise unsupported("inference_mode(False)")
    return new_object(torch_private.InferenceMode)


@model(torch_private.InferenceMode.__dict__["__enter__"].__func__)
def enter(trace: Trace, mode: Object, /) -> None:
    state = trace.torch_state
    if mode.source:
        raise unsupported("an inference mode from outside")
    state.set(GRAD_MODE, GRAD_MODE.get())
    state.bring_graph_up_to_date()
    token = trace.graph.add("call_function", global_state.enter_inference_mode, (True,), {}, None)
    state.inference_modes.append((mode, token, GRAD_MODE.get()))
    state.set(GRAD_MODE, False)
    state.in_graph[GRAD_MODE] = False


@model(torch_private.InferenceMode.__dict__["__exit__"].__func__)
def leave(trace: Trace, mode: Object, /, *exception: Variable) -> None:
    state = trace.torch_state
    if not state.inference_modes or state.inference_modes[-1][0] is not mode:
        raise unsupported("leaving an inference mode that began before this graph")
    _, token, grad_mode = state.inference_modes.pop()
    trace.graph.add("call_function", global_state.exit_inference_mode, (token,), {}, None)
    state.set(GRAD_MODE, grad_mode)
    state.in_graph[GRAD_MODE] = grad_mode


@model(torch.is_inference_mode_enabled)
def is_inference_mode_enabled(trace: Trace, /) -> bool:
    trace.torch_state.guard_entry()
    return bool(trace.torch_state.inference_modes) or torch.is_inference_mode_enabled()


# From torch 2.14 `Function.apply` is written in C, and so has no module to load its plug-in by.
if not isinstance(vars(Function)["apply"], classmethod):
    plugins.load("models: torch.autograd.function")
