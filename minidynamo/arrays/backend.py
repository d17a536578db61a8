"""Take over from the backend the graphs that have NumPy calls."""

from typing import Any

from torch.fx import GraphModule

from minidynamo.arrays import is_array_node
from minidynamo.arrays.repeated_warnings import already_shown
from minidynamo.arrays.user_lines import forward_of
from minidynamo.backends import GRAPH_COMPILERS, Backend, Function, GraphCompiler


def compile_graph(
    graph: GraphModule, target: str | None, compile_tensors: Backend, edit_kernel: Any = None
) -> Function:
    from minidynamo.arrays.kernels import compile_arrays  # A graph that only runs never needs it.

    return compile_arrays(graph, target, compile_tensors, edit_kernel)


GRAPH_COMPILERS["NumPy"] = GraphCompiler(is_array_node, compile_graph, forward_of, already_shown)
