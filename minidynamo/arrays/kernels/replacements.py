"""Take a stretch out of a graph, and put one call in its place."""

import operator

from torch import fx

from minidynamo.arrays.kernels.reuse import reuse_temporaries
from minidynamo.backends import Function
from minidynamo.tensors import torch_private


def inputs_of(nodes: list[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    used = (each for node in nodes for each in node.all_input_nodes)
    return [each for each in dict.fromkeys(used) if each not in inside]


def used_outside(nodes: list[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def copy_of(
    nodes: list[fx.Node], outputs: list[fx.Node]
) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
    """The stretch as a graph of its own, and what stands in that for each node."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in inputs_of(nodes):
        copies[node] = graph.placeholder(node.name)
        copies[node].target, copies[node].meta = copies[node].name, {**node.meta}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph, copies


def extract(root: fx.GraphModule, nodes: list[fx.Node], outputs: list[fx.Node]) -> fx.GraphModule:
    graph, _ = copy_of(nodes, outputs)
    reuse_temporaries(graph)
    module = torch_private.forgetful(fx.GraphModule(root, graph))
    module.meta.update(root.meta)
    return module


def replace(nodes: list[fx.Node], outputs: list[fx.Node], name: str, function: Function) -> None:
    """The outputs become items of what `function` returns. Views of them are taken again."""
    graph, end = nodes[-1].graph, nodes[-1].next
    function.__module__, function.__name__ = "run", name  # FX names it by these.
    with graph.inserting_before(end):
        call = graph.call_function(function, tuple(inputs_of(nodes)))
    call.meta["replaces"] = nodes
    for node in nodes:
        end.prepend(node)
    for place, node in enumerate(outputs):
        node.op, node.target = "call_function", operator.getitem
        node.args, node.kwargs = (call, place), {}
    for node in reversed(nodes):
        if not node.users:
            graph.erase_node(node)
