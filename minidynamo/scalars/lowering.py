"""Numbers from tensors in the ATen graph. The wrapper that calls the kernels computes them."""

from typing import Any

from torch.fx import Node

from minidynamo.lowering.recording import Interpreter
from minidynamo.tensors import expression_of
from minidynamo.tensors.operators import aten, map_values


def record(interpreter: Interpreter, node: Node, args: Any) -> Any:
    """Copy a node of the torch-level graph, which keeps its symbol."""
    interpreter.blame(node)
    recorder, symbolic = interpreter.recorder, node.meta["example_value"]
    builder = recorder.builder
    function: Any = aten.item.default if node.op == "call_method" else node.target
    args = map_values(builder.number, map_values(recorder.read, args))
    name = function.__name__.partition(".")[0]
    copy = builder.append(function, args, {}, symbolic, name)
    copy.meta.update(on_data=node.meta["on_data"], effects=node.meta["on_data"])
    if symbolic is not None:
        builder.numbers[expression_of(symbolic)] = copy
    return symbolic
