"""`autograd.Function`, which is torch's way for users to define an op."""

from typing import Any

from torch import Tensor, is_grad_enabled, no_grad
from torch.autograd.function import Function, FunctionCtx

from minidynamo.tracer.registry import stand_in
from minidynamo.tracer.stand_ins.primitives import give_up


@stand_in(getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"]))  # In C from 2.14.
def apply(cls: Any, *args: Any) -> Any:
    """Where no gradient is wanted, only `forward` matters. Otherwise autograd runs it for real."""
    needs_grad = tuple([isinstance(each, Tensor) and each.requires_grad for each in args])
    if is_grad_enabled() and any(needs_grad):
        give_up("an autograd.Function whose backward will be needed")
    with no_grad():
        if cls.setup_context is Function.setup_context:
            context: Any = FunctionCtx()
            context.needs_input_grad = needs_grad
            result = cls.forward(context, *args)
            if hasattr(context, "dirty_tensors"):
                give_up("an autograd.Function that calls mark_dirty()")
        else:
            result = cls.forward(*args)
    for output in result if isinstance(result, tuple) else (result,):
        if isinstance(output, Tensor) and any(output is each for each in args):
            give_up("an autograd.Function that returns its input")
    return result
