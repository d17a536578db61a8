"""The parts of torch that are written in C and are not ops: properties and switches."""

from typing import Any

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Field
from minidynamo.tensors import storage_of, torch_private
from minidynamo.tensors.global_state import GRAD_MODE
from minidynamo.tracer import data, objects, tensor_inputs, tensor_ops
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import model, model_of_each
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Object, Tensor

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
    has_old_history = is_unwritten or tensor.fake.grad_fn is None
    if tensor.source and has_old_history and name in ("is_leaf", "grad", "grad_fn"):
        trace.guard(is_exactly(Field(tensor.source, "is_leaf"), tensor.real.is_leaf))
        if tensor.real.is_leaf or name != "grad":  # Reading `grad` of any other tensor warns.
            return objects.field(trace, tensor, name)
    elif not tensor.source and not tensor.fake.requires_grad:
        if name in ("is_leaf", "grad", "grad_fn"):
            return True if name == "is_leaf" else None
    raise Unsupported(Break.TENSOR_DATA, f"Tensor.{name} needs the real tensor")


@model_of_each(*torch_private.GETTERS)
def get_switch(getter: Any, trace: Trace, /, *args: Any) -> Any:
    trace.torch_state.guard_entry()
    return data.run(trace, trace.torch_state.guarded, getter, *args)


@model(torch_private.set_grad_enabled)
def set_grad_enabled(trace: Trace, enabled: bool, /) -> None:
    trace.torch_state.set(GRAD_MODE, enabled)
