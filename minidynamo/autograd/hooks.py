"""Tracing `Tensor.register_hook` (Dynamo: `TensorVariable.method_register_hook`).

A hook on a tensor that only the graph sees becomes a subgraph, and so a part of the compiled
backward pass. A tensor that the caller sees too may get more gradients, and more hooks. There the
real hook is registered on the real tensor, with the other side effects.
"""

from typing import Any

import torch
from torch.fx import Node
from torch.utils.hooks import RemovableHandle

from minidynamo.autograd import late_tracing, recorded_callbacks  # noqa: F401
from minidynamo.autograd.callbacks import register_hook
from minidynamo.autograd.subgraphs import blamed_on, notes, refuse
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tracer.breaks import Break, Restart, Unsupported
from minidynamo.tracer.journal import DeferredCall
from minidynamo.tracer.models.tensors import traceable
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Object, Tensor, Variable, new_object

REAL_HOOKS = "hooks that stay real"
REGISTER = torch.Tensor.register_hook
_MUST_STAY = ("ndim", "shape", "dtype", "device")


def run_hook(hook: Any, gradient: Any) -> tuple[Any]:
    """The tracer inlines this, and on a miss it runs for real."""
    return (hook(gradient),)


@model(REGISTER)
def trace_register_hook(trace: Trace, owner: Object, /, hook: Variable) -> Variable:
    tensor = traceable(owner)
    if not tensor.fake.requires_grad:
        raise Unsupported(Break.RAISES, "a hook needs a tensor that requires grad")
    trace.torch_state.guard_autograd()
    site = Hook(trace, tensor)
    with blamed_on(Break.BACKWARD, "a hook on a tensor"):
        trace.journal.allow_write(tensor)
        if tensor.source or site.number in notes(trace, REAL_HOOKS):
            site.register_after_the_graph(hook)
        else:
            site.record(hook)
    trace.at_end += (site,)
    return new_object(Handle)


class Handle(RemovableHandle):
    """What `register_hook` returns. It cannot be rebuilt, so any use of it is a graph break."""


@model(Handle.remove, Handle.__enter__)
def use_handle(trace: Trace, handle: Object, /) -> None:
    raise trace.outlives(handle)


class Hook(late_tracing.Site):
    """Only when the trace has ended is it known whether a hook may be a subgraph."""

    def __init__(self, trace: Trace, tensor: Tensor) -> None:
        super().__init__(trace)
        self.tensor, self.grad_fn = tensor, tensor.fake.grad_fn
        self.node: Node | None = None
        """None if the hook is real."""

    def register_after_the_graph(self, hook: Variable) -> None:
        if self.trace.graph.parent:
            raise refuse("it is in a subgraph, and its tensor or its closure outlives that")
        call = DeferredCall(REGISTER, (self.tensor, hook))
        self.trace.journal.writes.setdefault(self.tensor, {})[object()] = call

    def record(self, hook: Variable) -> None:
        graph, like = self.trace.graph, self.tensor.fake
        if self.grad_fn is None:
            raise refuse("its tensor is a new leaf")
        (result,) = self.trace_callback("hook", run_hook, [hook], [self.tensor], saved=[])
        if result and any(getattr(result.fake, x) != getattr(like, x) for x in _MUST_STAY):
            raise refuse("it changes the shape, dtype or device of the gradient")
        arguments = (*self.arguments, graph.node_of(self.tensor))
        self.node = graph.add("call_function", register_hook, arguments, self.options, None)

    def __call__(self, builder: Builder) -> None:
        if not self.node and self.is_overwritten():
            reason = "a tensor that outlives the graph is given a hook, and is then written to"
            raise self.failure(reason)
        if self.node and self.must_be_real(builder):
            hooks = [each for each in self.trace.at_end if isinstance(each, Hook)]
            # The hooks of one tensor run in their order, so they are all real or none is.
            tensors = {each.tensor for each in hooks if each.must_be_real(builder)}
            notes(self.trace, REAL_HOOKS).update(x.number for x in hooks if x.tensor in tensors)
            raise Restart
        if self.node:
            late_tracing.note_what_the_caller_sees(builder, self.node)

    def is_overwritten(self) -> bool:
        """The hook then belongs to a value that nobody can see any more."""
        return self.tensor.fake.grad_fn is not self.grad_fn

    def must_be_real(self, builder: Builder) -> bool:
        is_seen = self.tensor.storage in late_tracing.memory_of(*builder.outputs)
        gains = (is_seen or self.closure.reads_what_is_written()) and not self.is_overwritten()
        return gains or self.closure.is_outdated(builder)
