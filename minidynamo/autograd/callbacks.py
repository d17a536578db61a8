"""The ops by which a graph gives autograd the user's code (Dynamo: `AutogradFunctionApply`).

A *callback* is the `backward` of an `autograd.Function`, or a hook on a tensor. Each op has it as
a subgraph, which is right only while the Python state that it read is as it was traced. A graph
takes nothing but tensors and numbers, so that state comes in on an empty tensor, as its attribute
`held`. When the callback is due, its guards are checked again. On a miss the user's Python runs.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo import _runtime
from minidynamo.lowering.graphs import Function
from minidynamo.tensors import global_state, refusal, torch_private

OFF_IN_A_BACKWARD_PASS = (
    global_state.GRAD_MODE,
    *map(global_state.autocast_enabled, global_state.AUTOCAST_DEVICES),
)


@contextlib.contextmanager
def switched_to(values: global_state.Snapshot, switches: Any = global_state.SWITCHES) -> Iterator:
    """For code that runs in the backward pass, but under the global state of another time."""

    def set_all(values: global_state.Snapshot) -> None:
        for switch, value in zip(switches, values, strict=True):
            if switch.get() != value:  # Other threads share most switches, so touch no more.
                switch.set(value)

    before = global_state.snapshot(switches)
    try:
        set_all(values)
        yield
    finally:
        set_all(before)


@dataclass(frozen=True, slots=True, repr=False)
class Callback:
    guards: _runtime.Entry
    """On the values that a call holds. If they pass, it gives the inputs that the subgraph read."""
    python: Function
    """`(held values, tensors, gradients)`: makes the real `ctx` or closure, and runs the code."""


class Held:
    """What one call leaves for its callback: the objects that eager's `ctx` or closure would."""

    def __init__(self, callback: Callback, values: tuple[Any, ...]) -> None:
        self.callback, self.values = callback, values
        self.inputs = callback.guards.run(None, values)
        self.marks = _marks_of(self.inputs)

    def is_as_traced(self) -> bool:
        return _marks_of(self.callback.guards.run(None, self.values)) == (self.marks or ())


def _marks_of(inputs: Any) -> tuple[Any, ...] | None:
    """A tensor may have other contents by now, since it is only read when the subgraph runs."""
    if inputs is _runtime.RUN_UNCOMPILED:
        return None
    return tuple((id(x), x.data_ptr()) if isinstance(x, torch.Tensor) else repr(x) for x in inputs)


def hold(callback: Callback, *values: Any) -> torch.Tensor:
    """The guard machine calls this, to load the graph's input for a callback."""
    state: Any = torch.empty(0, dtype=torch.uint8, device="cpu")
    state.held = Held(callback, values)
    return state


def is_as_traced(state: torch.Tensor) -> bool:
    """A fake holds nothing, and stands for the state that was traced."""
    return not hasattr(state, "held") or state.held.is_as_traced()


def run_callback(
    body: Function, state: Any, absent: Sequence[int], gradients: Sequence[Any], *tensors: Any
) -> tuple[Any, ...]:
    """`absent` has the places of the gradients that were None when `body` was traced."""
    given = [each for each in gradients if each is not None]
    fits = all((each is None) == (place in absent) for place, each in enumerate(gradients))
    if hasattr(state, "held") and not (fits and _is_plain_pass(given) and is_as_traced(state)):
        return state.held.callback.python(state.held.values, tensors, gradients)
    if not fits:
        raise NotImplementedError("a hook or a backward is given None for a gradient")
    return without_wrapper(body)(*given, *tensors)


def without_wrapper(body: Function) -> Function:
    """Called as a module, a graph prints its source when an op raises."""
    return getattr(body, "forward", body)


def _is_plain_pass(gradients: list[Any]) -> bool:
    if torch.is_grad_enabled() or global_state.is_any_autocast_enabled():
        return False
    return all(type(each) is torch.Tensor and not refusal(each) for each in gradients)


def refuse_recorders(body: Any) -> None:
    """A backend that records the graph by running it would lose the guards, or the callback.

    Under `fullgraph=True` no break can help, and it gets what torch.compile would give it.
    """
    if "if refused" in getattr(body, "meta", ()) and is_being_recorded():
        raise RuntimeError("a hook, or the backward of an autograd.Function, cannot be recorded")


def is_being_recorded() -> bool:
    modes = (type(each).__name__ for each in torch_private.dispatch_modes())
    return torch.jit.is_tracing() or "ProxyTorchDispatchMode" in modes


# Hooks


def hook_of(body: Function, state: Any, kept: Sequence[Any]) -> Function:
    def hook(gradient: Any) -> Any:
        (result,) = run_callback(body, state, (), [gradient], *kept)
        return gradient if result is None else result

    return hook


@torch.fx.node.has_side_effect
def register_hook(body: Function, state: Any, tensor: Any, kept: Sequence[Any] = ()) -> None:
    """The op: `body(gradient, *kept)` becomes a hook on the tensor."""
    refuse_recorders(body)
    tensor.register_hook(hook_of(body, state, kept))


# The backward of a Function


def custom_backward(
    body: Any,
    state: Any,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    saved: Sequence[Any] = (),
    kept: Sequence[Any] = (),
    *,
    name: str = "Traced",
    dirty: Sequence[int] = (),
    non_differentiable: Sequence[int] = (),
    absent: Sequence[int] = (),
    materialize: bool = True,
) -> tuple[Any, ...]:
    """The op: autograd takes `outputs`, which `forward` has computed, to be made from `inputs` in
    one step. Its derivative is `body(*gradients, *saved, *kept)`. The numbers count outputs.
    Where no gradient is wanted, `body` and `state` are None."""

    def set_up(ctx: Any) -> tuple[Any, ...]:
        ctx.run = functools.partial(run_callback, body, state, absent)
        ctx.kept, ctx.materializes = kept, materialize
        ctx.kinds = [x if x is None else (x.shape, x.dtype, x.device) for x in outputs]
        ctx.save_for_backward(*saved)
        ctx.has_saved = bool(saved)
        ctx.mark_dirty(*(outputs[place] for place in dirty))
        ctx.mark_non_differentiable(*(outputs[place] for place in non_differentiable))
        ctx.set_materialize_grads(False)  # Nodes are also run by hand, without the engine's help.
        return tuple(outputs)

    refuse_recorders(body)
    return _named(name).apply(*inputs, set_up)


def as_view(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as the Function of this name would hand it on. Autograd forbids writing to it."""
    same = [tensor]
    return custom_backward(lambda x: (x,), None, same, same, name=name, materialize=False)[0]


class Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        return inputs[-1](ctx)

    @staticmethod
    @torch_private.hidden_from_dynamo
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if ctx.materializes:
            gradients = tuple(
                torch.zeros(kind[0], dtype=kind[1], device=kind[2]) if kind and x is None else x
                for x, kind in zip(gradients, ctx.kinds, strict=True)
            )
        saved = ctx.saved_tensors if ctx.has_saved else ()  # To ask would raise in a second pass.
        return *ctx.run(gradients, *saved, *ctx.kept), None


@functools.cache
def _named(name: str) -> Any:
    """Autograd names its node, and so its errors, after the class."""
    return type(name, (Traced,), {})


def is_traced_function(grad_fn: Any) -> bool:
    return hasattr(grad_fn, "materializes")
