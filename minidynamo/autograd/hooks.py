"""Tracing `Tensor.register_hook` (Dynamo: `TensorVariable.method_register_hook`).

A hook on a tensor that only the graph sees becomes a subgraph, and so a part of the compiled
backward pass. A tensor that the caller sees too may get more gradients, and more hooks. There the
real hook is registered on the real tensor, with the other side effects.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils.hooks import RemovableHandle

from minidynamo.autograd import late_tracing, recorded_callbacks  # noqa: F401
from minidynamo.autograd.callbacks import register_hook
from minidynamo.autograd.closures import Closure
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


def run_hook(hook: Any, gradient: Any) -> tuple[Any]:
    """The tracer inlines this, and on a miss it runs for real."""
    return (hook(gradient),)


@model(REGISTER)
def trace_register_hook(trace: Trace, owner: Object, /, hook: Variable) -> Variable:
    tensor, site = traceable(owner), late_tracing.Site(trace, Hook)
    if not tensor.fake.requires_grad:
        raise Unsupported(Break.RAISES, "a hook needs a tensor that requires grad")
    trace.torch_state.guard_autograd()
    registered = Hook(site, tensor, tensor.fake.grad_fn)
    with blamed_on(Break.BACKWARD, "a hook on a tensor"):
        trace.journal.allow_write(tensor)
        if tensor.source or site.number in notes(trace, REAL_HOOKS):
            _register_after_the_graph(trace, tensor, hook)
        else:
            registered.node, registered.closure = _record(trace, tensor, hook)
    trace.at_end += (registered,)
    return new_object(Handle)


def _register_after_the_graph(trace: Trace, tensor: Tensor, hook: Variable) -> None:
    if trace.graph.parent:
        raise refuse("it is in a subgraph, and its tensor or its closure outlives that")
    trace.journal.writes.setdefault(tensor, {})[object()] = DeferredCall(REGISTER, (tensor, hook))


def _record(trace: Trace, tensor: Tensor, hook: Variable) -> tuple[Node, Closure]:
    if tensor.fake.grad_fn is None:
        raise refuse("its tensor is a new leaf")
    callback = late_tracing.trace_callback(trace, "hook", run_hook, [hook], [tensor])
    (result,), like = callback.results, tensor.fake
    if result and any(getattr(result.fake, x) != getattr(like, x) for x in _MUST_STAY):
        raise refuse("it changes the shape, dtype or device of the gradient")
    arguments = (callback.body, callback.state, trace.graph.node_of(tensor))
    kept = {"kept": callback.kept} if callback.kept else {}
    return trace.graph.add("call_function", register_hook, arguments, kept, None), callback.closure


_MUST_STAY = ("ndim", "shape", "dtype", "device")


class Handle(RemovableHandle):
    """What `register_hook` returns. It cannot be rebuilt, so any use of it is a graph break."""


@model(Handle.remove, Handle.__enter__)
def use_handle(trace: Trace, handle: Object, /) -> None:
    raise trace.outlives(handle)


@dataclass
class Hook:
    """Only when the trace has ended is it known whether a hook may be a subgraph."""

    site: late_tracing.Site
    tensor: Tensor
    grad_fn: Any
    node: Node | None = None
    closure: Closure | None = None
    """Both are None if the hook is real."""

    def __call__(self, builder: Builder) -> None:
        if self.closure is None and self.is_overwritten():
            reason = "a tensor that outlives the graph is given a hook, and is then written to"
            raise self.site.blamed_for(Unsupported(Break.BACKWARD, reason))
        if self.closure and self.must_be_real(builder):
            hooks = [each for each in builder.trace.at_end if isinstance(each, Hook)]
            # The hooks of one tensor run in their order, so they are all real or none is.
            tensors = {each.tensor for each in hooks if each.must_be_real(builder)}
            real = {each.site.number for each in hooks if each.tensor in tensors}
            notes(builder.trace, REAL_HOOKS).update(real)
            raise Restart
        if self.node:
            late_tracing.note_what_the_caller_sees(builder, self.node)

    def is_overwritten(self) -> bool:
        """The hook then belongs to a value that nobody can see any more."""
        return self.tensor.fake.grad_fn is not self.grad_fn

    def must_be_real(self, builder: Builder) -> bool:
        is_seen = self.tensor.storage in late_tracing.memory_of(*builder.outputs)
        closure = self.closure
        would_miss = closure is not None and closure.reads_what_is_written()
        is_outdated = closure is not None and closure.is_outdated(builder)
        return is_outdated or ((is_seen or would_miss) and not self.is_overwritten())
