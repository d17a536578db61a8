"""Put the nodes of a graph that updates its inputs in an order in which it can do so in place.

What can fail comes first, so that nothing has to be undone: Adam divides by a number for each
parameter, after it has updated those before. Then comes all the work on one parameter, and all on
the next, so that each gets one kernel. Clipping and the `_foreach_` ops go op by op instead.
"""

from typing import Any

from torch.fx import Graph, Node

from minidynamo.lowering import cleanup
from minidynamo.lowering.excerpts import missing_ancestors
from minidynamo.lowering.graphs import effects_at, is_number
from minidynamo.tensors.operators import aten


def order_update(graph: Graph, handed_on: Any) -> None:
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    if any(node.meta["stretch"] for node in nodes):  # It has a backward pass, or writes in parts.
        return
    work = dict.fromkeys(node for node in nodes if not effects_at(node).written)

    def is_given(node: Node) -> bool:
        return node not in work

    early = set(missing_ancestors(filter(cleanup.must_run, work), is_given))
    for node in filter(is_number, work):  # A number in between would keep two kernels apart.
        if all(each in early or is_given(each) for each in node.all_input_nodes):
            early.add(node)
    ends = [node for node in work if all(map(is_given, node.users))]
    rest = missing_ancestors(ends, lambda node: node in early or is_given(node))
    output = graph.output_node()
    for node in (*rest, *filter(is_given, nodes)):
        output.prepend(node)


cleanup.LAYOUTS[aten.copy_.default.__name__] = order_update
