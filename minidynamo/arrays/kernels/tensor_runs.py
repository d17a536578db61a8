"""Hand the torch ops between two NumPy calls to the backend for tensors."""

import itertools

import torch
from torch import fx

from minidynamo.arrays.kernels.layouts import example_of, is_array, name_of
from minidynamo.arrays.kernels.replacements import extract, inputs_of, replace, used_outside
from minidynamo.arrays.recording import is_array_node
from minidynamo.backends import Backend
from minidynamo.tensors import torch_private
from minidynamo.tensors.numbers import SYMBOLIC


def compile_runs(root: fx.GraphModule, graph: fx.Graph, backend: Backend) -> None:
    nodes = [node for node in graph.nodes if node.op != "get_attr"]
    if not all(map(_is_pure, filter(_is_torch_op, nodes))):
        return  # A run would be lowered for the grad mode, or the strides, of another time.
    for is_torchs, run in itertools.groupby(nodes, _is_torch_op):
        if is_torchs:
            _compile(root, list(run), backend)


def _compile(root: fx.GraphModule, run: list[fx.Node], backend: Backend) -> None:
    inputs, outputs = inputs_of(run), used_outside(run)
    results = [each for each in map(example_of, outputs) if not isinstance(each, SYMBOLIC)]
    if results and all(map(torch.is_tensor, results)) and all(map(_can_be_passed, inputs)):
        function = backend(extract(root, run, outputs), [*map(example_of, inputs)])
        replace(run, outputs, "tensors", lambda *inputs: function(*inputs))


def _is_torch_op(node: fx.Node) -> bool:
    is_numpys = is_array_node(node) or any(map(is_array, node.all_input_nodes))
    return node.op.startswith("call") and not is_numpys and "replaces" not in node.meta


def _is_pure(node: fx.Node) -> bool:
    """Whether it changes neither a tensor nor torch's state."""
    example = example_of(node)
    if not isinstance(example, torch.Tensor):
        return example is not None and bool(node.all_input_nodes) and "out" not in node.kwargs
    is_written = example.is_inference() or torch_private.version_of(example) > 0
    return not is_written and not name_of(node).endswith("_")


def _can_be_passed(node: fx.Node) -> bool:
    """Lowering reads each symbol from an input, which the middle of a graph may lack."""
    example = example_of(node)
    if node.op == "placeholder":
        return True
    return isinstance(example, torch.Tensor) and not any(
        isinstance(size, torch.SymInt) for size in (*example.shape, *example.stride())
    )
