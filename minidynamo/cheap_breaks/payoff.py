"""What compiling NumPy calls would gain, and what the graph breaks between them would cost.

NumPy's calls are no faster in a graph than in the user's own code. Only kernels gain anything,
and the cost model of the backend says how much. All times are in nanoseconds, and none is measured,
so a program is treated alike on each run.
"""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch.fx import Node

from minidynamo._runtime import instance_dict
from minidynamo.backends import GRAPH_COMPILERS
from minidynamo.guards.checks import Check, has_type, is_exactly
from minidynamo.guards.sources import Apply, Field, Known, Source
from minidynamo.tensors.numbers import SYMBOLIC
from minidynamo.tracer.kinds import PluginFake
from minidynamo.tracer.trace import Trace

HAND_OFF, GUARDED_INPUT = 3_000, 1_000
"""Somewhat more than they take, since a saving is less sure than a cost."""
TINY = 64
"""Arrays of up to this many elements all take about the same time."""


def is_weighed(trace: Trace) -> bool:
    """Whoever names a backend, or asks for a whole graph, gets graphs whether they pay or not."""
    return trace.options.has_default_backend and not trace.options.fullgraph


def is_array_call(node: Node) -> bool:
    return any(each.savings and each.owns(node) for each in GRAPH_COMPILERS.values())


def has_other_ops(nodes: Iterable[Node]) -> bool:
    """Whether there is more than NumPy and arithmetic on Python's numbers: above all, torch."""
    for node in nodes:
        example = node.meta["example_value"]
        is_known = is_array_call(node) or isinstance(example, SYMBOLIC)
        if not is_known or isinstance(example, torch.Tensor):
            return True
    return False


def savings_of(trace: Trace, nodes: list[Node]) -> dict[Node, float]:
    estimates = (each.savings for each in GRAPH_COMPILERS.values() if each.savings)
    found = (estimate(nodes, trace.graph.submodules) for estimate in estimates)
    return {node: saving for savings in found for node, saving in savings.items()}


def cost_of_segment(nodes: list[Node]) -> float:
    """Of handing off to these nodes, and of checking the arrays that they read."""
    inputs = {each for node in nodes for each in node.all_input_nodes}.difference(nodes)
    arrays = [each for each in inputs if isinstance(each.meta["example_value"], PluginFake)]
    return HAND_OFF + GUARDED_INPUT * len(arrays)


def shapes_of(nodes: Iterable[Node]) -> frozenset[tuple[int, ...]]:
    examples = (node.meta["example_value"] for node in nodes)
    return frozenset(each.shape for each in examples if isinstance(each, PluginFake))


def checks_on_size(real: Any, source: Source) -> list[Check]:
    """What did not pay for this value may do so for one that is much larger."""
    if type(real) is numpy.ndarray:
        size, measure = real.size, Field(source, "size")
    elif size := largest_part(real):
        measure = Apply(largest_part, source)  # type: ignore[assignment]
    else:
        return []
    return [has_type(source, type(real)), at_most(measure, max(2 * size, TINY))]


def at_most(source: Source, limit: int) -> Check:
    return is_exactly(Apply(operator.le, source, Known(limit)), True)


def largest_part(owner: Any) -> int:
    """The size of the largest array among the first items or attributes."""
    if type(owner).__dictoffset__ and not issubclass(type(owner), type):
        owner = instance_dict(owner)
    parts = owner.values() if type(owner) is dict else owner if type(owner) in (list, tuple) else ()
    first = itertools.islice(parts, 64)
    return max([each.size for each in first if type(each) is numpy.ndarray], default=0)
