"""The functions of torch that are no ops, and that its own Python code asks."""

from typing import Any

import torch

from minidynamo.tracer import (
    iteration,
    objects,
    reading,
    tensor_ops,
)
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.models.tensors import traceable
from minidynamo.tracer.registry import methods, model, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Constant,
    Object,
    Tensor,
    Variable,
    new_tuple,
)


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


@model(torch.Size)
def new_size(trace: Trace, sizes: Variable | None = None, /) -> Variable:
    items = iteration.all_items(trace, sizes) if sizes else []
    if not all(reading.type_of(trace, item) is int for item in items):
        raise unsupported("a torch.Size of what is not an int")
    return new_tuple(items, torch.Size)
