"""Nodes that can fail, as `1 / x.item()` can, and the checks that the graph makes on purpose.

When one fails, `rewrite/recovery.py` runs the segment again uncompiled, which raises eager's own
error at its own line. For that the inputs must be as they were. Our backend sees to it by writing
to them last, so an optimizer's parameters are not copied. For any other backend they are.
"""

import math
from typing import Any

import torch
from torch.fx import Node, has_side_effect

from minidynamo.tensors import Effects
from minidynamo.tracer import effects
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Tensor


@has_side_effect
def expect(value: Any, expected: bool) -> None:
    """In a graph: a guard that is checked late."""
    if bool(value) is not expected:
        raise ValueError(f"the graph was traced for a branch on data that is {expected}")


@has_side_effect
def expect_within(number: Any, low: Any, high: Any) -> None:
    """In a graph: ATen refuses a scalar that overflows its dtype, and a kernel does not look."""
    if not low <= number <= high and (isinstance(high, int) or math.isfinite(number)):
        raise OverflowError(f"{number} is out of range")


def add_node(trace: Trace, target: Any, args: Any, example: Any, may_fail: bool) -> Node:
    """`target` is a function, or the name of a method."""
    graph = trace.graph
    if graph.parent:
        reason = "a number is read from a tensor in a function that runs as a subgraph"
        raise Unsupported(Break.TENSOR_DATA, reason)
    graph.refuse_if_full()
    if may_fail:
        prepare_for_failure(trace, target)
    kind = "call_method" if isinstance(target, str) else "call_function"
    node = graph.add(kind, target, args, {}, example)
    node.meta["on_data"] = Effects(may_raise=may_fail)
    return node


def prepare_for_failure(trace: Trace, function: Any) -> None:
    trace.needs_recovery = True  # Our error is not eager's, so it must not leave the function.
    effects.note_possible_failure(trace, function, is_custom=False)
    graph = trace.graph
    new = list(graph.written_inputs.values())[graph.inputs_at_risk :]
    are_plain = all(isinstance(each, Tensor) and each.fake.grad_fn is None for each in new)
    if are_plain and not (graph.writes_in_part or torch.is_grad_enabled()):
        graph.may_raise, graph.inputs_at_risk = True, len(graph.written_inputs)
    else:  # These writes cannot wait.
        effects.prepare_for_failure(trace, function)


def check_ranges(trace: Trace) -> None:
    """Called after each op has run on fakes, and before its node is added."""
    ranges = trace.fake_mode.shape_env.unbacked.ranges
    while ranges:
        number, *limits = ranges.pop()
        add_node(trace, expect_within, (trace.graph.node_of_number(number), *limits), None, True)
