"""Numbers from tensors in the ATen graph. The wrapper that calls the kernels computes them."""

from typing import Any

from torch.fx import Node

from minidynamo.codegen.wrapper import WrapperCodegen
from minidynamo.lowering.graphs import value_of
from minidynamo.lowering.recording import Interpreter
from minidynamo.tensors import expression_of
from minidynamo.tensors.expressions import printed_call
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
    copy.meta.update(on_data=spell, effects=node.meta["on_data"])
    if symbolic is not None:
        builder.numbers[expression_of(symbolic)] = copy
    return symbolic


def spell(wrapper: WrapperCodegen, node: Any) -> str:
    """The Python that computes a number, such as `1 - u1`."""
    if node.target in (aten.item.default, sum):
        function = "sum" if node.target is sum else "Tensor.item"
        return f"{function}({', '.join(map(wrapper.spell, node.args))})"
    operands = tuple(expression_of(value_of(each)) for each in node.args)
    return wrapper.names.in_formula(printed_call(node.target, operands)[0])
