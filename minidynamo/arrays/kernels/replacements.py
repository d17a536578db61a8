"""Take stretches out of a graph, and join it again with one call in the place of each."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from minidynamo.arrays.kernels.reuse import reuse_temporaries
from minidynamo.backends import Function
from minidynamo.cpython import generated


@dataclass
class Replacement:
    """Nodes that `function` replaces, which takes `inputs` and returns `outputs`."""

    nodes: list[fx.Node]
    outputs: list[fx.Node]
    name: str = ""
    function: Function | None = None

    @property
    def inputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        used = (each for node in self.nodes for each in node.all_input_nodes)
        return [each for each in dict.fromkeys(used) if each not in inside]

    def extract(self, root: fx.GraphModule) -> fx.GraphModule:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].target, copies[node].meta = copies[node].name, {**node.meta}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        reuse_temporaries(graph)
        module = generated.forgetful(fx.GraphModule(root, graph))
        module.meta.update(root.meta)
        return module


GraphItem = fx.Node | Replacement


def used_outside(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def join(root: fx.GraphModule, items: Sequence[GraphItem]) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for item in items:
        if isinstance(item, fx.Node):
            copies[item] = graph.node_copy(item, copies.__getitem__)
            continue
        function: Any = item.function
        function.__module__, function.__name__ = "run", item.name  # FX names it by these.
        call = graph.call_function(function, tuple(copies[each] for each in item.inputs))
        for place, node in enumerate(item.outputs):
            arguments = call, place
            copies[node] = graph.create_node(
                "call_function", operator.getitem, arguments, name=node.name
            )
            copies[node].meta.update(node.meta)
    has_changed = reuse_temporaries(graph) or any(isinstance(item, Replacement) for item in items)
    return generated.forgetful(fx.GraphModule(root, graph)) if has_changed else root
