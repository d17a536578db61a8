"""`autograd.Function`, which is torch's way for users to define an op."""

from typing import Any

from torch import Tensor, is_grad_enabled, no_grad
from torch.autograd.function import Function, FunctionCtx

from minidynamo.polyfills.primitives import give_up
from minidynamo.tracer.registry import polyfill


class Context(FunctionCtx):
    """As much of autograd's `ctx` as a forward pass needs when no backward pass will follow."""

    def mark_dirty(self, *tensors: Any) -> None:
        give_up("an autograd.Function that calls mark_dirty()")

    def mark_non_differentiable(self, *tensors: Any) -> None:
        if not all(isinstance(each, Tensor) for each in tensors):
            give_up("an autograd.Function that marks what is not a tensor")

    def set_materialize_grads(self, value: bool) -> None:
        if type(value) is not bool:
            give_up("set_materialize_grads() of what is not a bool")

    def __getattr__(self, name: str) -> Any:
        give_up("an autograd.Function that reads what only the real ctx may have")


@polyfill(getattr(vars(Function)["apply"], "__func__", vars(Function)["apply"]))  # In C from 2.14.
def apply(cls: Any, *args: Any) -> Any:
    """Where no gradient is wanted, only `forward` matters. Otherwise autograd runs it for real."""
    sets_up = cls.setup_context is not Function.setup_context
    if sets_up and len(args) < cls.forward.__code__.co_argcount and cls.forward.__defaults__:
        args += cls.forward.__defaults__[len(args) - cls.forward.__code__.co_argcount :]
    needs_grad = tuple([isinstance(each, Tensor) and each.requires_grad for each in args])
    if is_grad_enabled() and any(needs_grad):
        give_up("an autograd.Function whose backward will be needed")
    context: Any = Context()
    context.needs_input_grad = needs_grad
    with no_grad():
        result = cls.forward(*args) if sets_up else cls.forward(context, *args)
        if sets_up:
            cls.setup_context(context, args, result)
    outputs = tuple(result) if isinstance(result, tuple) else (result,)
    for output in outputs:
        if isinstance(output, Tensor) and any(output is each for each in args):
            give_up("an autograd.Function that returns its input")
        if isinstance(output, Tensor) and output.requires_grad:
            give_up("an autograd.Function whose result has to be detached")
    return outputs if isinstance(result, tuple) else result
