"""Describe kernels for the record of events: what each fused, and why it stopped there."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import fx

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.ops import type_name
from minidynamo.codegen.targets import Signature
from minidynamo.codegen.translation import base_of, readers_of
from minidynamo.events.kernels import (
    KernelGenerated,
    LoopStatement,
    Origin,
    Refusal,
    WrapperGenerated,
)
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
    origins = tuple(map(Origin.of, sorted(kernel.origins)))
    return KernelGenerated(
        name=name,
        target=target,
        source=source,
        ops=tuple(ops),
        nodes=tuple(origin.node for origin in origins),
        refusals=tuple(dict.fromkeys(refusals)),
        bytes_read=kernel.bytes_moved("load"),
        bytes_written=kernel.bytes_moved("store"),
        writes=tuple(f"{type_name(x.dtype)}{[*x.shape]}" for x in kernel.buffers("store")),
        loops=str(kernel),
        sizes=tuple(map(str, kernel.sizes)),
        reduced=kernel.reduced,
        statements=tuple(_statements(kernel)),
        origins=origins,
        line_origins=line_origins(source, source, sorted(kernel.origins)),
    )


def line_origins(
    source: str, ending: str, otherwise: Iterable[fx.Node] = ()
) -> tuple[tuple[Origin, ...], ...]:
    """For each line of `source`. Only a `Writer` knows them, and one has printed its `ending`."""
    count = len(source.splitlines())
    start, nodes = count - len(ending.splitlines()), getattr(ending, "nodes", None)
    lines = (nodes.get(number - start, ()) if nodes else otherwise for number in range(count))
    return tuple(tuple(Origin.of(node) for node in line if node) for line in lines)


def _statements(kernel: Kernel) -> Iterator[LoopStatement]:
    texts = str(kernel).splitlines()[len(kernel.sizes) :]
    for text, each, axes, passes in zip(
        texts, kernel.body, kernel.axes, kernel.passes, strict=True
    ):
        node = each.origin.name if each.origin else None
        buffer = each.detail.buffer.name if each.op in ("load", "store") else None
        yield LoopStatement(text.strip(), each.op, each.operands, axes, passes, node, buffer)


def wrapper_event(
    source: str, signatures: Iterable[Signature], unfused: Reasons, steps: Iterable[Any], call: str
) -> WrapperGenerated:
    called = {getattr(step, "node", None) for step in steps}  # Not a copy that a kernel has saved.
    refusals = tuple(_refusal(node, reason) for node, reason in unfused.items() if node in called)
    names = tuple(each.name for each in signatures)
    return WrapperGenerated(source, names, refusals, line_origins(source, call))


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
