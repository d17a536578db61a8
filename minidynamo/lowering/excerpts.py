"""Copy a part of the recorded graph into a graph of its own, for the compiler.

The parts are what runs between two in-place ops, and in training each backward graph.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from minidynamo.lowering import graphs
from minidynamo.lowering.graphs import append_node, as_module, bytes_of, effects_at, owner_of
from minidynamo.tensors import FakeMode, Storage
from minidynamo.tensors.effects import NO_EFFECTS
from minidynamo.tensors.operators import tensors_in

Nodes = dict[Node, None]
"""A set that keeps its order."""

# Compile time grows faster than a graph does, so a long loop is still cut now and then.
_MOST_WAITING = 64


@dataclass(frozen=True)
class Excerpt:
    graph_module: GraphModule
    inputs: list[Node]
    """What to pass, and what comes back, as nodes of the recorded graph."""
    outputs: list[Node]


def missing_ancestors(nodes: Iterable[Node], have: Callable[[Node], bool]) -> list[Node]:
    """The given nodes and all they depend on, short of what we have, each after its arguments."""
    order: Nodes = {}
    stack = [(node, False) for node in reversed(list(nodes))]
    while stack:
        node, arguments_done = stack.pop()
        if arguments_done:
            order[node] = None
        elif node not in order and not have(node):
            stack.append((node, True))
            stack += [(argument, False) for argument in reversed(node.all_input_nodes)]
    return list(order)


def stretches(work: list[Node], results: Iterable[Node]) -> Iterator[tuple[Nodes, list[Node]]]:
    """The nodes of each stretch, and those among them that are results or that others need."""
    bodies = _join_stretches(work)
    used_elsewhere = (
        owner
        for body in bodies[1:]
        for node in body
        for owner in map(owner_of, node.all_input_nodes)
        if owner not in body
    )
    wanted = {node: place for place, node in enumerate(dict.fromkeys([*results, *used_elsewhere]))}
    for body in bodies:
        yield body, sorted(filter(wanted.__contains__, body), key=wanted.__getitem__)


def _join_stretches(work: list[Node]) -> list[Nodes]:
    """In a loop of `out[i] = f(x[i])`, let the writes wait, so that one graph computes each `f`.

    The values that wait take memory: at most an eighth of the inputs', or for small ones 1 MiB.
    """
    inputs = work[0].graph.find_nodes(op="placeholder") if work else []
    total = sum(map(bytes_of, filter(graphs.is_tensor, inputs)))
    limit = max(total // 8, min(total, 1 << 20))
    bodies: list[Nodes] = []
    joined: Nodes = {}
    waiting: Nodes = {}
    for _, nodes in itertools.groupby(work, lambda node: node.meta["stretch"]):
        body = dict.fromkeys(nodes)
        if next(iter(body)).meta.get("in_place"):
            waiting |= body
        elif joined and _may_overtake(body, joined, waiting, limit):
            joined |= body
            continue
        else:
            joined, waiting = body, {}
        bodies.append(body)
    return bodies


def _may_overtake(body: Nodes, joined: Nodes, waiting: Nodes, limit: int) -> bool:
    """Whether `body` can run as a part of `joined`, before the in-place ops that are waiting."""
    if len(waiting) >= _MOST_WAITING:
        return False
    has_effects = any(effects_at(node) != NO_EFFECTS for node in body)
    if has_effects or any(effects_at(node).opaque for node in waiting):
        return False
    written = {each for node in (*joined, *waiting) for each in effects_at(node).written}
    if any(each in waiting or _is_in(each, written) for each in _read_by(body)):
        return False
    held = [each for each in _read_by(waiting) if each in joined and not _is_in(each, written)]
    return sum(map(bytes_of, filter(graphs.is_tensor, held))) <= limit


def _read_by(nodes: Nodes) -> set[Node]:
    return {owner_of(each) for node in nodes for each in node.all_input_nodes}


def _is_in(node: Node, storages: set[Storage]) -> bool:
    return any(each.fake_storage in storages for each in tensors_in(node.meta["val"]))


def extract(
    mode: FakeMode,
    body: Collection[Node],
    outputs: list[Node],
    first_inputs: list[Node],
    may_repeat: Callable[[Node], bool],
) -> Excerpt:
    """A graph of the nodes in `body`.

    Any other node that they need is computed again, as late as possible, if `may_repeat` allows
    it. Otherwise it becomes an input, after `first_inputs`.
    """
    inputs = dict.fromkeys(first_inputs)
    order: Nodes = {}

    def have(node: Node) -> bool:
        if node not in body and not may_repeat(node):
            inputs.setdefault(node)
        return node in order or node in inputs

    for node in (*body, *outputs):
        order.update(dict.fromkeys(missing_ancestors([node], have)))

    graph = Graph()
    copies: dict[Node, Any] = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].target = copies[node].name
        copies[node].meta.update(val=node.meta["val"], stack_trace=node.stack_trace)
    for node in sorted(order, key=lambda node: bool(effects_at(node).written)):  # Writes go last.
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = append_node(graph, node.op, node.target, args, kwargs, node.name)
        copies[node].meta.update(node.meta)
    graph.output(tuple(copies[node] for node in outputs))
    return Excerpt(as_module(mode, graph), list(inputs), outputs)
