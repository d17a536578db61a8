"""Hand the torch ops between two NumPy calls to the backend for tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from minidynamo.arrays.fake_array import FakeArray
from minidynamo.arrays.kernels.layouts import example_of, name_of
from minidynamo.arrays.kernels.pieces import Function, GraphItem, Piece, used_outside
from minidynamo.arrays.recording import is_array_node
from minidynamo.tensors import torch_private
from minidynamo.tensors.numbers import SYMBOLIC

Backend = Callable[[fx.GraphModule, list[Any]], Function]


def compile_runs(root: fx.GraphModule, steps: list[GraphItem], backend: Backend) -> list[GraphItem]:
    ops = {step for step in steps if isinstance(step, fx.Node) and _is_torch_op(step)}
    if not all(map(_is_pure, ops)):
        return steps  # A run would be lowered for the grad mode, or the strides, of another time.
    compiled: list[GraphItem] = []
    run: list[fx.Node] = []
    for step in steps:
        if isinstance(step, fx.Node) and step in ops:
            run.append(step)
            continue
        if run and not (isinstance(step, fx.Node) and step.op == "get_attr"):
            compiled += _compile(root, run, backend)
            run = []
        compiled.append(step)
    return compiled


def _compile(root: fx.GraphModule, run: list[fx.Node], backend: Backend) -> Sequence[GraphItem]:
    piece = Piece(run, used_outside(run), "tensors")
    results = [*map(example_of, piece.outputs)]
    if (
        not any(isinstance(each, torch.Tensor) for each in results)
        or not all(isinstance(each, (torch.Tensor, *SYMBOLIC)) for each in results)
        or not all(map(_can_be_passed, piece.inputs))
    ):
        return run
    function = backend(piece.extract(root), [*map(example_of, piece.inputs)])
    piece.function = lambda *inputs: function(*inputs)
    return [piece]


def _is_torch_op(node: fx.Node) -> bool:
    takes_array = any(isinstance(example_of(each), FakeArray) for each in node.all_input_nodes)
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
