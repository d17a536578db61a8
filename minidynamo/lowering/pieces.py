"""Copy a part of the recorded graph into a graph of its own, for the compiler.

The parts are the stretches between in-place ops, the forward graph, and each backward graph.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from minidynamo.cpython import generated
from minidynamo.lowering.graphs import append_node, effects_at, owner_of
from minidynamo.tensors import FakeMode, torch_private


@dataclass(frozen=True)
class Piece:
    graph_module: GraphModule
    inputs: list[Node]
    """What to pass, and what comes back, as nodes of the recorded graph."""
    outputs: list[Node]


def missing_ancestors(nodes: Iterable[Node], have: Callable[[Node], bool]) -> list[Node]:
    """The given nodes and all they depend on, short of what we have, each after its arguments."""
    order: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(nodes))]
    while stack:
        node, arguments_done = stack.pop()
        if arguments_done:
            order[node] = None
        elif node not in order and not have(node):
            stack.append((node, True))
            stack += [(argument, False) for argument in reversed(node.all_input_nodes)]
    return list(order)


def stretches(
    work: list[Node], results: Iterable[Node]
) -> Iterator[tuple[dict[Node, None], list[Node]]]:
    """The nodes of each piece, and those among them that are results or that others need."""
    bodies = [dict.fromkeys(body) for _, body in itertools.groupby(work, lambda n: n.meta["piece"])]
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


def extract(
    mode: FakeMode,
    body: Collection[Node],
    outputs: list[Node],
    first_inputs: list[Node],
    may_repeat: Callable[[Node], bool],
) -> Piece:
    """A graph of the nodes in `body`.

    Any other node that they need is computed again, as late as possible, if `may_repeat` allows
    it. Otherwise it becomes an input, after `first_inputs`.
    """
    inputs = dict.fromkeys(first_inputs)
    order: dict[Node, None] = {}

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
    return Piece(as_module(mode, graph), list(inputs), outputs)


def as_module(mode: FakeMode, graph: Graph) -> GraphModule:
    """Its Python code is generated only if someone runs or reads it."""
    graph_module = generated.forgetful(torch_private.LazyGraphModule(torch.nn.Module(), graph))
    graph_module.meta["fake_mode"] = mode
    return graph_module
