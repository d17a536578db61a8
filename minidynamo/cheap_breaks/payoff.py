"""What compiling would gain, and what the graph breaks on the way would cost.

A graph of single numbers wins nothing back, whatever the backend. NumPy's calls are no faster in a
graph than in the user's own code: only kernels gain, and the backend's cost model says how much.
All times are in nanoseconds, and none is measured, so a program is treated alike on each run.
"""

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch.fx import Node

from minidynamo._runtime import instance_dict
from minidynamo.backends import GRAPH_COMPILERS
from minidynamo.guards.checks import Guard, has_type, is_exactly
from minidynamo.guards.sources import Apply, Field, Known, Source
from minidynamo.tensors.numbers import SYMBOLIC
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.kinds import PluginFake
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Lazy

HAND_OFF, GUARDED_INPUT = 3_000, 1_000
"""Somewhat more than they take, since a saving is less sure than a cost."""
FEW_ELEMENTS = 16
"""An array this small, such as a point, counts as a scalar: NumPy's time is all in the call."""
TINY = 64
"""Arrays of up to this many elements all take about the same time."""

NO_SAVING = "a loop is left to NumPy, since kernels would save less than compiling it costs"
CHANGING_SIZES = "a loop is left to NumPy, since its arrays change size from turn to turn"


def is_weighed(trace: Trace) -> bool:
    """Whoever names a backend, or asks for a whole graph, gets graphs whether they pay or not."""
    return trace.options.has_default_backend and not trace.options.fullgraph


def calls_since(trace: Trace, last: Node | None = None) -> list[Node]:
    """The nodes of the graph so far, but for its inputs, that come after `last`."""
    newest = reversed(trace.graph.graph.nodes)
    return [*itertools.takewhile(lambda x: x is not last and x.op != "placeholder", newest)][::-1]


def inputs_of(nodes: list[Node]) -> set[Node]:
    return {each for node in nodes for each in node.all_input_nodes}.difference(nodes)


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")  # A subgraph has none.


def shapes_of(nodes: Iterable[Node]) -> frozenset[tuple[int, ...]]:
    return frozenset(each.shape for each in map(example_of, nodes) if isinstance(each, PluginFake))


def is_array_call(node: Node) -> bool:
    return any(each.savings and each.owns(node) for each in GRAPH_COMPILERS.values())


def has_other_ops(nodes: Iterable[Node]) -> bool:
    """Whether there is more than NumPy and arithmetic on Python's numbers: above all, torch."""
    for node in nodes:
        is_known = is_array_call(node) or isinstance(example_of(node), SYMBOLIC)
        if not is_known or isinstance(example_of(node), torch.Tensor):
            return True
    return False


def computed_with(node: Node) -> list[Any]:
    """The arrays and tensors of an op. Indexing does not compute on what it indexes, and a view
    says nothing about the work to come."""
    is_indexing = node.target in (operator.getitem, operator.setitem)
    examples = [*map(example_of, node.all_input_nodes[1:] if is_indexing else node.all_input_nodes)]
    if not is_indexing or getattr(example_of(node), "ndim", None) == 0:
        examples.append(example_of(node))
    return [example for example in examples if isinstance(example, PluginFake | torch.Tensor)]


def is_scalar(example: Any) -> bool:
    if isinstance(example, PluginFake):
        return math.prod(example.shape) <= FEW_ELEMENTS
    return example.ndim == 0


def savings_of(trace: Trace, nodes: list[Node]) -> dict[Node, float]:
    estimates = (each.savings for each in GRAPH_COMPILERS.values() if each.savings)
    found = (estimate(nodes, trace.graph.submodules) for estimate in estimates)
    return {node: saving for savings in found for node, saving in savings.items()}


def cost_of_segment(nodes: list[Node]) -> float:
    """Of handing off to these nodes, and of checking the arrays that they read."""
    arrays = [each for each in inputs_of(nodes) if isinstance(example_of(each), PluginFake)]
    return HAND_OFF + GUARDED_INPUT * len(arrays)


def named_globals(frame: Frame) -> dict[str, Any]:
    function: Any = frame.function
    namespace = function.real.__globals__
    return {name: namespace[name] for name in frame.program.code.co_names if name in namespace}


def may_reach_torch(frame: Frame) -> bool:
    """A branch that has not run yet may call a model, which must then be compiled."""
    held = [getattr(value, "real", None) for value in frame.slots.values() if value.source]
    reals, torchs = [*named_globals(frame).values(), *held], torch.Tensor | torch.nn.Module
    return any(real is torch or issubclass(type(real), torchs) for real in reals)


def guards_on_sizes(frame: Frame, with_ints: bool = False) -> list[Guard]:
    """What did not pay for these values may do so for much larger ones. An int may be the size of
    arrays that are yet to be made. What the segment has read is guarded anyway."""
    arrays = [name for name, real in named_globals(frame).items() if type(real) is numpy.ndarray]
    values = *frame.slots.values(), *map(frame.load_global, arrays)
    checks = []
    for real, source in ((each.real, each.source) for each in values if isinstance(each, Lazy)):
        measure: Source
        if type(real) is numpy.ndarray:
            measure, limit = Field(source, "size"), max(2 * real.size, TINY)
        elif type(real) is int and with_ints:
            measure, limit = source, 2 * abs(real) + 8
        elif size := largest_part(real):
            measure, limit = Apply(largest_part, source), max(2 * size, TINY)
        else:
            continue
        is_small = Apply(operator.le, measure, Known(limit))
        checks += [has_type(source, type(real)), is_exactly(is_small, True)]
    return [Guard(check, frame.location, False) for check in checks]


def largest_part(owner: Any) -> int:
    """The size of the largest array among the first items or attributes."""
    if type(owner).__dictoffset__ and not issubclass(type(owner), type):
        owner = instance_dict(owner)
    parts = owner.values() if type(owner) is dict else owner if type(owner) in (list, tuple) else ()
    first = itertools.islice(parts, 64)
    return max([each.size for each in first if type(each) is numpy.ndarray], default=0)
