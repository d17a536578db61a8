"""A source for a number that the graph will compute from counts, so that a guard can read it.

A count is a tensor of one element on the CPU, to which the graph at most adds. A forecast may be
wrong, by rounding or through a write that it does not see. The graph's own check notices.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from minidynamo.guards.sources import Apply, Known, Source
from minidynamo.tensors import FakeTensor, torch_private
from minidynamo.tracer.trace import Trace

DEEPEST = 16
ADDITIONS = (operator.add, operator.iadd, "add", "add_")


class Forecast(NamedTuple):
    source: Source
    value: Any


def forecast(trace: Trace, node: Any, depth: int = 0) -> Forecast | None:
    if not isinstance(node, Node):
        return Forecast(Known(node), node) if isinstance(node, int | float) else None
    example = node.meta["example_value"]
    is_tensor = isinstance(example, FakeTensor)
    if depth > DEEPEST or (is_tensor and (example.dim() or not example.is_cpu)):
        return None
    if node in trace.graph.inputs:
        given = Forecast(*trace.graph.inputs[node])
        return apply(torch_private.TensorBase.item, [given]) if is_tensor else given
    function, args = as_arithmetic(node) if is_tensor else (node.target, node.args)
    operands = [forecast(trace, each, depth + 1) for each in args]
    if function == "item":
        return operands[0]
    return apply(function, operands) if callable(function) and all(operands) else None


def as_arithmetic(node: Any) -> tuple[Any, Any]:
    """The function of numbers and the operands that give what a tensor holds, or None and ()."""
    if node.target is operator.getitem and node.args[0].target is torch._foreach_add_:
        node, place = node.args
        args = [each[place] if isinstance(each, list | tuple) else each for each in node.args]
        return (operator.add, args) if node.kwargs.get("alpha", 1) == 1 else (None, ())
    if node.target in ADDITIONS and not node.kwargs:
        return operator.add, node.args
    values = {torch.zeros: [0], torch.ones: [1], torch.tensor: node.args[:1]}
    return ("item", values[node.target]) if node.target in values else (None, ())


def apply(function: Any, operands: list[Any]) -> Forecast | None:
    sources, values = zip(*operands, strict=True)
    try:
        return Forecast(Apply(function, *sources), function(*values))
    except (ArithmeticError, ValueError):
        return None
