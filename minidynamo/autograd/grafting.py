"""Hang the graph of a replayed backward pass on the tensors that the caller really got.

A replay makes twins of the results, and second-order terms lead to those. But the caller's hooks
are on the real results, and `autograd.grad` may ask for a derivative by one. Autograd cannot
move an edge. So a *graft* hides the replayed graph in one node whose inputs are the real tensors,
and runs it by hand as far as their twins.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError

from minidynamo.autograd import autograd_graph
from minidynamo.autograd.autograd_graph import Edge, differentiate, edge_of
from minidynamo.tensors import torch_private
from minidynamo.tensors.operators import aten

Ends = dict[Edge, torch.Tensor]
"""Each edge at which a replayed graph ends, and the tensor that is to get its gradient."""


def history_of(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that passes its gradient to `tensor` as it is now, whatever is written to it later.

    After `x += f(x)`, holding `x` itself in the node of `f` is a cycle that no collector can see.
    """
    return aten._unsafe_view.default(tensor, tensor.shape)


def adopt_history(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    """Give an input that was written in place the history of an alias of it.

    A copy of memory onto itself stores nothing, and so what is saved of it stays valid.
    """
    with torch_private.preserving_version(tensor):
        tensor.copy_(alias)
    tensor.grad_fn  # noqa: B018  A view notes the version at which this was last worked out.


def token_for(tensor: torch.Tensor) -> torch.Tensor:
    """The history alone, without the memory."""
    token = history_of(tensor)
    token.data = _without_memory(tensor)
    return token


def _without_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, (0,) * tensor.dim())


class Marked(torch.autograd.Function):
    """Does nothing to a tensor, but can give a token for it: a saved result keeps its edge."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.save_for_backward(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


def weak_history_of(tensor: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """For a node to find its own result by. The tensor may die while its hooks live on."""
    if torch_private.is_view(tensor):  # Its node is made anew after each write, hooks and all.
        view, version = weakref.ref(tensor), torch_private.version_of(tensor)

        def unless_written() -> torch.Tensor | None:
            found = view()
            return found if found is None or torch_private.version_of(found) == version else None

        return unless_written
    with (
        torch.autograd.graph.saved_tensors_hooks(_without_memory, lambda token: token),
        torch_private.preserving_version(tensor),
    ):
        node: Any = weakref.ref(Marked.apply(tensor).grad_fn)

    def unless_freed() -> torch.Tensor | None:
        with contextlib.suppress(RuntimeError):
            return node() and node().saved_tensors[0]
        return None

    return unless_freed


def recomputation_under(hooks: tuple[Any, Any]) -> Callable[..., None] | None:
    """A checkpoint around the call runs its function again, updates of batch norm and all, in each
    backward pass that unpacks a tensor. A replay has its own tensors, so it unpacks this one."""
    if getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    token: Any = Marked.apply(torch.ones((), requires_grad=True, device="cpu").clone())

    def recompute(*gradients: Any) -> None:
        with contextlib.suppress(CheckpointError):  # It is unpacked only once in each pass.
            token.grad_fn.saved_tensors  # noqa: B018

    return recompute


def call_before_unpacking(nodes: Iterable[Any], hook: Callable[..., None]) -> None:
    for node in nodes:
        if torch_private.fields_for_saving(node):
            node.register_prehook(hook)
            node.metadata["prehook"] = hook  # For `_graft` to find.


def run_grafted(
    nodes: Iterable[Any],
    starts: list[Edge],
    gradients: Any,
    exits: list[Edge],
    ends: Ends,
    hooks: autograd_graph.Hooks,
) -> list[Any]:
    """Send gradients through some nodes of a replayed graph, from `starts` as far as `exits`. If
    that is itself differentiated, it leads to `ends`."""
    if not torch.is_grad_enabled():
        return differentiate(nodes, starts, gradients, exits, hooks)
    # Autograd sees only the tensor inside a batched one.
    plain = [*map(torch_private.unbatched, gradients)]
    batched = map(torch_private.batched_like, plain, gradients)
    found = differentiate(nodes, starts, batched, exits, hooks)
    ends = ends | {edge_of(each): each for each in plain if _is_differentiable(each)}
    grafted = _graft([*map(torch_private.unbatched, found)], ends)
    return [*map(torch_private.batched_like, grafted, found)]


def _is_differentiable(gradient: Any) -> bool:
    return gradient is not None and gradient.requires_grad


def _graft(outputs: list[Any], ends: Ends) -> list[Any]:
    # As with stages, outputs share a node only if they lead to the same tensors. Then no hook and
    # no node runs that would not in eager.
    nodes = autograd_graph.discover(filter(_is_differentiable, outputs), ends)
    ends = ends | _leaves_behind(nodes, outputs)
    bits = {edge: 1 << place for place, edge in enumerate(ends)}
    reached: dict[Any, int] = defaultdict(int)
    for node in reversed([*autograd_graph.in_backward_order(nodes)]):
        for edge in nodes[node]:
            reached[node] |= bits.get(edge) or reached[edge[0]]
    groups: dict[int, list[int]] = defaultdict(list)
    for place, output in enumerate(outputs):
        if _is_differentiable(output):
            groups[bits.get(edge_of(output)) or reached[output.grad_fn]].append(place)

    twins = sum(bits[edge] for edge, real in ends.items() if edge != edge_of(real))
    if not any(group & twins for group in groups):
        return outputs
    for group, places in groups.items():
        own = {edge: real for edge, real in ends.items() if group & bits[edge]}
        hidden = [outputs[place] for place in places]
        hooks: dict[Any, int] = defaultdict(int)
        for node in autograd_graph.discover(hidden, own):
            hooks[node.metadata.get("prehook")] |= reached[node]
        inputs = [
            _with_hooks(real, [hook for hook in hooks if hook and hooks[hook] & bits[edge]])
            for edge, real in own.items()
        ]
        grafted = Graft.apply((hidden, own), *inputs)
        for place, output in zip(places, grafted, strict=True):
            outputs[place] = output
    return outputs


def _leaves_behind(nodes: Iterable[Any], outputs: list[Any]) -> Ends:
    """The Python of a callback may use tensors that the compiled graph knows nothing of."""
    targets = (target for node in nodes for target, _ in node.next_functions)
    leaves: list[Any] = [getattr(each, "variable", None) for each in targets] + outputs
    return {edge_of(each): each for each in leaves if _is_differentiable(each) and each.is_leaf}


def _with_hooks(tensor: torch.Tensor, hooks: list[Any]) -> torch.Tensor:
    """The engine runs no hook inside a graft, so each moves to the inputs that it leads to."""
    for hook in hooks:
        tensor = history_of(tensor)
        tensor.register_hook(hook)
    return tensor


class Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: tuple[list[Any], Ends], *real: torch.Tensor) -> tuple[Any, ...]:
        ctx.hidden = hidden
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in hidden[0])

    @staticmethod
    @torch_private.hidden_from_dynamo
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if ctx.hidden is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after it has been freed. "
                "Specify retain_graph=True the first time."
            )
        outputs, ends = ctx.hidden
        if not torch_private.backward_keeps_graph():
            ctx.hidden = None
        nodes = autograd_graph.in_backward_order(autograd_graph.discover(outputs, ends))
        return None, *run_grafted(nodes, [*map(edge_of, outputs)], gradients, [*ends], ends, {})
