"""Walk and run autograd's graph of `grad_fn` nodes by hand (PyTorch: the autograd engine).

Running the nodes ourselves takes a few lines, and lets us run any part of the graph alone and
know which node each op belongs to. The same code runs on fake tensors, to record the backward
pass, and on real ones, for a double backward.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from minidynamo.autograd.callbacks import is_traced_function
from minidynamo.tensors import torch_private

Edge = tuple[Any, int]
"""Where the gradient of one tensor goes: a node, and which of its results the tensor was.
For a leaf, the tensor's `id` stands in the place of the node."""
Hooks = dict[Edge, list[Callable[[Any], Any]]]


def edge_of(tensor: torch.Tensor) -> Edge:
    return (id(tensor), 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def edge_behind(alias: Any) -> Edge:
    """That of the one tensor from which this one was made."""
    return _as_edge(*alias.grad_fn.next_functions[0])


def _as_edge(node: Any, place: int) -> Edge:
    is_leaf = type(node).__name__ == "AccumulateGrad"
    return (id(node.variable), 0) if is_leaf else (node, place)


def discover(tensors: Iterable[torch.Tensor], inputs: Collection[Edge]) -> dict[Any, list[Edge]]:
    """The nodes between some tensors and the inputs, with their edges.

    The order depends only on the shape of the graph, so it matches up two runs of one program.
    """
    found: dict[Any, list[Edge]] = {}
    stack = [edge_of(each) for each in tensors if each.grad_fn is not None]
    while stack:
        node, _ = edge = stack.pop()
        if edge not in inputs and node not in found and not isinstance(node, int):
            found[node] = [_as_edge(*each) for each in node.next_functions if each[0] is not None]
            stack += found[node]
    return found


def in_backward_order(nodes: dict[Any, list[Edge]]) -> Iterator[Any]:
    """The order of the real engine: of the nodes that wait for no other, the youngest first."""
    waiting = Counter(target for edges in nodes.values() for target, _ in edges)
    ranks = {node: (-torch_private.sequence_number_of(node), n) for n, node in enumerate(nodes)}
    ready = sorted((ranks[node], node) for node in nodes if not waiting[node])
    while ready:
        _, node = heapq.heappop(ready)
        yield node
        for target, _ in nodes[node]:
            waiting[target] -= 1
            if not waiting[target] and target in nodes:
                heapq.heappush(ready, (ranks[target], target))


def differentiate(
    nodes: Iterable[Any], starts: list[Edge], given: Iterable[Any], ends: list[Edge], hooks: Hooks
) -> list[Any]:
    """Send gradients from some edges of a real graph through its nodes, as far as `ends`."""
    gradients: dict[Edge, Any] = {}
    for edge, gradient in zip(starts, given, strict=True):
        if gradient is not None:
            gradients[edge] = gradients[edge] + gradient if edge in gradients else gradient
    gradients = gradients or dict.fromkeys(starts)
    outside_any_backward(lambda: propagate(nodes, gradients, ends=set(ends), hooks=hooks))
    return [gradients.get(edge) for edge in ends]


def outside_any_backward(function: Callable[[], None]) -> None:
    """During `autograd.grad`, nodes skip the gradients that *that* call does not need.

    A `backward()` needs them all, so run the function from a hook in a tiny one.
    """
    if not torch_private.is_in_backward():
        return function()
    grad_enabled = torch.is_grad_enabled()
    leaf = torch.zeros((), requires_grad=True, device="cpu")
    leaf.register_hook(lambda _: torch.set_grad_enabled(grad_enabled)(function)())
    with torch_private.outside_batched_gradients():
        leaf.backward()


def propagate(
    nodes: Iterable[Any],
    gradients: dict[Edge, Any],
    before_node: Callable[[Any], None] = lambda node: None,
    accumulate: Callable[[Any, Any], Any] = torch.add,
    ends: Collection[Edge] = (),
    hooks: Hooks | None = None,
) -> None:
    """Run nodes in order. Each takes its gradients out of `gradients` and adds its results.

    None is a gradient too: torch's own nodes only pass it on, but the user's code gets to see it.
    """
    for node in nodes:
        edges = [(node, place) for place in range(len(torch_private.results_of(node)))]
        if not any(edge in gradients and edge not in ends for edge in edges):
            continue
        incoming = [None if edge in ends else gradients.pop(edge, None) for edge in edges]
        for place, edge in enumerate(edges):
            for hook in hooks.get(edge, ()) if hooks else ():
                before_node(node)
                incoming[place] = hook(incoming[place])
        before_node(node)
        for edge, gradient in _call(node, incoming):
            total = gradients.setdefault(key := _as_edge(*edge), None)
            if gradient is not None:
                fitted = _fit(gradient, edge)
                gradients[key] = fitted if total is None else accumulate(total, fitted)


def _call(node: Any, incoming: list[Any]) -> list[tuple[Edge, Any]]:
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    missing = [each is None for each in incoming if not is_traced_function(node)]
    if missing and all(missing):
        return [(edge, None) for edge in node.next_functions if edge[0] is not None]
    if is_custom and any(missing):
        raise NotImplementedError(f"{node.name()} has a result that gets no gradient")
    outgoing = node.apply(*incoming) if is_custom else node(*incoming)
    outgoing = outgoing if isinstance(outgoing, tuple) else (outgoing,)
    _check_for_anomaly(node, outgoing)
    edges = list(node.next_functions)
    if is_custom:  # It also answers for its arguments that are not tensors.
        outgoing = [x for x, needed in zip(outgoing, node.needs_input_grad, strict=False) if needed]
        edges = [edge for edge in edges if edge[0] is not None]
    return [(edge, x) for edge, x in zip(edges, outgoing, strict=True) if edge[0] is not None]


def _check_for_anomaly(node: Any, outgoing: tuple[Any, ...]) -> None:
    """What the engine does after each node."""
    if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
        for place, gradient in enumerate(outgoing):
            if gradient is not None and gradient.isnan().any():
                message = f"Function '{node.name()}' returned nan values in its {place}th output."
                raise RuntimeError(message)


def _fit(gradient: torch.Tensor, edge: Edge) -> torch.Tensor:
    """Derivative formulas leave it to the engine to undo broadcasting and type promotion."""
    wanted = torch_private.results_of(edge[0])[edge[1]]
    if gradient.dim() != len(wanted.shape) or tuple(gradient.shape) != tuple(wanted.shape):
        gradient = gradient.sum_to_size(wanted.shape)
    return gradient if gradient.dtype == wanted.dtype else gradient.to(wanted.dtype)
