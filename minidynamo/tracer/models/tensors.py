"""The parts of torch that are written in C and are not ops: properties, questions and switches."""

from typing import Any

import torch

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Field
from minidynamo.tensors import enter_inference_mode, exit_inference_mode, storage_of
from minidynamo.tracer import data, iteration, objects, reading, tensor_inputs, tensor_ops
from minidynamo.tracer.breaks import Break, Restart, Unsupported, unsupported
from minidynamo.tracer.registry import methods, model, pure
from minidynamo.tracer.torch_state import AUTOCAST_NESTING, GRAD_MODE, Switch
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Object, Tensor, Value, new_object

METADATA = frozenset(
    """shape ndim dtype device layout requires_grad itemsize is_cpu is_cuda is_mps is_xpu is_xla
    is_meta is_sparse is_sparse_csr is_mkldnn is_nested is_quantized""".split()
)
VIEWS = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})


def traceable(owner: Object) -> Tensor:
    if not isinstance(owner, Tensor):
        reason = f"a tensor is not traced, because {tensor_inputs.why_untraceable(owner.real)}"
        raise Unsupported(Break.TENSOR_KIND, reason)
    return owner


def get_property(trace: Trace, owner: Object, name: str) -> Any:
    tensor = traceable(owner)
    if name in METADATA:
        return getattr(tensor.fake, name)
    if name in VIEWS:
        return tensor_ops.record(trace, getattr, [tensor, Constant(name)], {})
    is_unwritten = storage_of(tensor.fake) not in trace.graph.written_inputs
    if tensor.source and is_unwritten and name in ("is_leaf", "grad", "grad_fn"):
        trace.guard(is_exactly(Field(tensor.source, "is_leaf"), tensor.real.is_leaf))
        if tensor.real.is_leaf or name != "grad":  # Reading `grad` of any other tensor warns.
            return objects.field(trace, tensor, name)
    elif not tensor.source and not tensor.fake.requires_grad:
        if name in ("is_leaf", "grad", "grad_fn"):
            return True if name == "is_leaf" else None
    raise Unsupported(Break.TENSOR_DATA, f"Tensor.{name} needs the real tensor")


def set_property(trace: Trace, owner: Object, name: str, value: Value | None) -> None:
    tensor = traceable(owner)
    if name != "grad" or not tensor.source or not value or not reading.is_none(trace, value):
        raise Unsupported(Break.TENSOR_DATA, f"setting Tensor.{name} needs the real tensor")
    objects.set_field(trace, tensor, name, NONE)


@model(torch.Tensor.__iter__)
def iterate(trace: Trace, tensor: Object, /) -> Value:
    rows = tensor_ops.record(trace, torch.Tensor.unbind, [tensor, Constant(0)], {})
    return iteration.get_iterator(trace, rows)


@model(*methods(torch._C.TensorBase, "type"))
def convert(trace: Trace, tensor: Object, dtype: Any = None) -> Any:
    if dtype is None:
        return traceable(tensor).fake.type()
    if type(dtype) is type(torch.FloatTensor) and not (dtype.is_cuda or dtype.is_sparse):
        return tensor_ops.record(
            trace, torch.Tensor.to, [tensor, *map(Constant, ("cpu", dtype.dtype))], {}
        )
    if not isinstance(dtype, torch.dtype):
        raise unsupported("Tensor.type() with a legacy tensor type")
    return tensor_ops.record(trace, torch.Tensor.to, [tensor, Constant(dtype)], {})


def overrides_torch_functions(trace: Trace, values: Any) -> bool:
    trace.torch_state.guard_entry()
    if torch._C._len_torch_function_stack() or any(
        not isinstance(value := reading.read(trace, each), Tensor)
        and objects.class_attribute(trace, value.cls, "__torch_function__")
        for each in values
    ):
        raise Unsupported(Break.TENSOR_KIND, "__torch_function__ must see this call")
    return False


@model(torch._C._has_torch_function)
def any_in_sequence(trace: Trace, values: Value, /) -> bool:
    return overrides_torch_functions(trace, iteration.all_items(trace, values))


@model(torch._C._has_torch_function_unary, torch._C._has_torch_function_variadic)
def any_argument(trace: Trace, /, *values: Value) -> bool:
    return overrides_torch_functions(trace, values)


pure(torch.promote_types, torch.can_cast, torch._C._is_autocast_available, torch._C._nn._parse_to)
pure(torch._C._get_privateuse1_backend_name, torch.cuda.is_available, torch.cuda.device_count)


@model(torch._C._log_api_usage_once)
def log_api_usage(trace: Trace, event: str, /) -> None:
    pass


@model(
    torch._ops._Ops.__getattr__,
    torch._ops._OpNamespace.__getattr__,
    torch._ops.OpOverloadPacket.__getattr__,
)
def find_operator(trace: Trace, owner: Value, name: str, /) -> None:
    """`torch.ops` makes each attribute on first use. Let it, and then it is one like any other."""
    real = reading.read(trace, owner).real
    if hasattr(real, name) and name in vars(real):
        raise Restart
    raise Unsupported(Break.RAISES, f"torch.ops has no {name}")


# Switches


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


@model(torch.set_autocast_enabled)
def set_autocast_enabled(trace: Trace, device: str, enabled: bool, /) -> None:
    data.run(trace, trace.torch_state.guarded, torch.get_autocast_dtype, device)
    switch = Switch(torch.is_autocast_enabled, torch.set_autocast_enabled, (device,))
    trace.torch_state.set(switch, enabled)


@model(torch.set_autocast_dtype)
def set_autocast_dtype(trace: Trace, device: str, dtype: torch.dtype, /) -> None:
    trace.torch_state.set(
        Switch(torch.get_autocast_dtype, torch.set_autocast_dtype, (device,)), dtype
    )


@model(torch.set_autocast_cache_enabled)
def set_autocast_cache_enabled(trace: Trace, enabled: bool, /) -> None:
    switch = Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
    trace.torch_state.set(switch, enabled)


def register_nesting(function: Any, change: int) -> None:
    @model(function)
    def nest(trace: Trace, /) -> int:
        trace.torch_state.set(AUTOCAST_NESTING, AUTOCAST_NESTING.get() + change)
        return AUTOCAST_NESTING.get()


register_nesting(torch.autocast_increment_nesting, 1)
register_nesting(torch.autocast_decrement_nesting, -1)


@model(torch.clear_autocast_cache)
def clear_autocast_cache(trace: Trace, /) -> None:
    trace.torch_state.clear_autocast_cache()


# Inference mode is a C++ object, which cannot be rebuilt: a `with` block must end in its graph.
# It is traced as `no_grad`, which gives the same metadata.


@model(torch._C._InferenceMode)
def new_inference_mode(trace: Trace, enabled: bool, /) -> Value:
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
def leave(trace: Trace, mode: Object, /, *exception: Value) -> None:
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
