"""Copy a part of the recorded graph into a graph of its own, for the compiler.

The parts are what runs between two in-place ops, and in training each backward graph.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule, Node

from minidynamo.lowering.graphs import as_module, effects_at, owner_of
from minidynamo.plugins import Table
from minidynamo.tensors import FakeMode

Nodes = dict[Node, None]
"""A set that keeps its order."""

STRETCHES: Table[str, Callable[[list[Nodes]], list[Nodes]]] = Table("stretches")
"""Under "joined", what makes fewer graphs of them, by letting the in-place ops wait."""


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
    groups = itertools.groupby(work, lambda node: node.meta["stretch"])
    bodies = [dict.fromkeys(nodes) for _, nodes in groups]
    if len(bodies) > 2 and (join := STRETCHES.find("joined")):
        bodies = join(bodies)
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
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return Excerpt(as_module(mode, graph), list(inputs), outputs)
