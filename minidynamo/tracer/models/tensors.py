"""The parts of torch that are written in C and are not ops: properties and questions."""

from typing import Any

import torch

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Field
from minidynamo.tensors import storage_of
from minidynamo.tracer import iteration, objects, reading, tensor_inputs, tensor_ops
from minidynamo.tracer.breaks import Break, Restart, Unsupported, unsupported
from minidynamo.tracer.registry import methods, model, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Object, Tensor, Variable

METADATA = frozenset(
    """shape ndim dtype device layout requires_grad itemsize is_cpu is_cuda is_mps is_xpu is_xla
    is_meta is_sparse is_sparse_csr is_mkldnn is_nested is_quantized""".split()
)
VIEWS = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})


def traceable(owner: Object) -> Tensor:
    if not isinstance(owner, Tensor):
        raise tensor_inputs.untraceable(owner.real)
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


def set_property(trace: Trace, owner: Object, name: str, value: Variable | None) -> None:
    tensor = traceable(owner)
    if name != "grad" or not tensor.source or not value or not reading.is_none(trace, value):
        raise Unsupported(Break.TENSOR_DATA, f"setting Tensor.{name} needs the real tensor")
    objects.set_field(trace, tensor, name, NONE)


@model(torch.Tensor.__iter__)
def iterate(trace: Trace, tensor: Object, /) -> Variable:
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
def any_in_sequence(trace: Trace, values: Variable, /) -> bool:
    return overrides_torch_functions(trace, iteration.all_items(trace, values))


@model(torch._C._has_torch_function_unary, torch._C._has_torch_function_variadic)
def any_argument(trace: Trace, /, *values: Variable) -> bool:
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
def find_operator(trace: Trace, owner: Variable, name: str, /) -> None:
    """`torch.ops` makes each attribute on first use. Let it, and then it is one like any other."""
    real = reading.read(trace, owner).real
    if hasattr(real, name) and name in vars(real):
        raise Restart
    raise Unsupported(Break.RAISES, f"torch.ops has no {name}")
