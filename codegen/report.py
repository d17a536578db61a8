"""Describe kernels for the record of events: what each fused, and why it stopped there."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import fx

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.targets import Signature
from minidynamo.codegen.translation import base_of, readers_of
from minidynamo.events import described
from minidynamo.events.kernels import KernelGenerated, Origin, Refusal, WrapperGenerated
from minidynamo.lowering.graphs import is_number, maker_of
from minidynamo.tensors.operators import aten

Reasons = Mapping[Any, str]
"""By node."""

_APART = "it needs loops of its own, or other steps have to run between the two"
_BOOKKEEPING = (operator.getitem, aten.copy_.default)


def kernel_event(
    kernel: Kernel, name: str, target: str, source: str, unfused: Reasons, boundaries: Reasons
) -> KernelGenerated:
    nodes = sorted(kernel.origins)
    ops = [str(node.target) for node in nodes]
    return describe(kernel, name, target, source, ops, _refusals(nodes, unfused, boundaries))


def describe(
    kernel: Kernel, name: str, target: str, source: str, ops: list[str], refusals: Iterable[Refusal]
) -> KernelGenerated:
    nodes = tuple(node.name for node in sorted(kernel.origins))
    fused = tuple(ops), nodes, tuple(dict.fromkeys(refusals))
    traffic = kernel.bytes_moved("load"), kernel.bytes_moved("store")
    event = KernelGenerated(name, target, source, *fused, *traffic, str(kernel))
    return described("kernel", event, kernel) or event


def wrapper_event(
    source: str, signatures: Iterable[Signature], unfused: Reasons, steps: Iterable[Any], call: str
) -> WrapperGenerated:
    called = {getattr(step, "node", None) for step in steps}  # Not a copy that a kernel has saved.
    refusals = tuple(_refusal(node, reason) for node, reason in unfused.items() if node in called)
    event = WrapperGenerated(source, tuple(each.name for each in signatures), refusals)
    return described("wrapper", event, call) or event


def _refusal(node: fx.Node, reason: str) -> Refusal:
    return Refusal(node.name, str(node.target), reason, Origin.of(node))


def _refusals(nodes: list[fx.Node], unfused: Reasons, boundaries: Reasons) -> Iterator[Refusal]:
    inside = set(nodes)
    for node in nodes:
        tensors = (each for each in node.all_input_nodes if not is_number(each))
        producers = map(maker_of, map(base_of, tensors))
        edges = [(each, each) for each in producers] + [(each, node) for each in readers_of(node)]
        for neighbour, producer in edges:
            is_op = neighbour.op == "call_function" and neighbour.target not in _BOOKKEEPING
            if is_op and neighbour not in inside:
                reason = unfused.get(neighbour) or boundaries.get(producer, _APART)
                yield _refusal(neighbour, reason)
