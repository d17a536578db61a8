"""Hand the torch ops between two NumPy calls to the backend for tensors."""

from collections.abc import Sequence

import torch
from torch import fx

from minidynamo.arrays.kernels.layouts import example_of, is_array, name_of
from minidynamo.arrays.kernels.replacements import GraphItem, Replacement, used_outside
from minidynamo.arrays.recording import is_array_node
from minidynamo.backends import Backend
from minidynamo.tensors import torch_private
from minidynamo.tensors.numbers import SYMBOLIC


def compile_runs(root: fx.GraphModule, items: list[GraphItem], backend: Backend) -> list[GraphItem]:
    ops = {item for item in items if isinstance(item, fx.Node) and _is_torch_op(item)}
    if not all(map(_is_pure, ops)):
        return items  # A run would be lowered for the grad mode, or the strides, of another time.
    compiled: list[GraphItem] = []
    run: list[fx.Node] = []
    for item in items:
        if isinstance(item, fx.Node) and item in ops:
            run.append(item)
            continue
        if run and not (isinstance(item, fx.Node) and item.op == "get_attr"):
            compiled += _compile(root, run, backend)
            run = []
        compiled.append(item)
    return compiled


def _compile(root: fx.GraphModule, run: list[fx.Node], backend: Backend) -> Sequence[GraphItem]:
    replacement = Replacement(run, used_outside(run), "tensors")
    results = [*map(example_of, replacement.outputs)]
    if (
        not any(isinstance(each, torch.Tensor) for each in results)
        or not all(isinstance(each, (torch.Tensor, *SYMBOLIC)) for each in results)
        or not all(map(_can_be_passed, replacement.inputs))
    ):
        return run
    function = backend(replacement.extract(root), [*map(example_of, replacement.inputs)])
    replacement.function = lambda *inputs: function(*inputs)
    return [replacement]


def _is_torch_op(node: fx.Node) -> bool:
    takes_array = any(map(is_array, node.all_input_nodes))
    return node.op.startswith("call") and not is_array_node(node) and not takes_array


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
