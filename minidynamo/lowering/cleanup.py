"""Remove the nodes that repeat others, and those that nothing needs (PyTorch: CSE and DCE)."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from minidynamo.lowering.graphs import effects_at, is_free, is_number, op_behind
from minidynamo.plugins import Table
from minidynamo.settings import switches
from minidynamo.tensors import operators

LAYOUTS: Table[str, Callable[[Graph, dict[Node, Node]], None]] = Table("layouts")
"""Passes that rearrange nodes, or tensors which the caller never sees, by the op that gains."""


def clean(graph: Graph) -> None:
    _merge_repeated(graph)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not must_run(node):
            graph.erase_node(node)


def choose_layouts(graph: Graph, handed_on: dict[Node, Node]) -> None:
    """`handed_on` has the placeholders that only ever take a result of this graph, and that."""
    for op in dict.fromkeys(node.target for node in graph.nodes if callable(node.target)):
        if rearrange := LAYOUTS.find(getattr(op, "__name__", "")):
            rearrange(graph, handed_on)


def must_run(node: Node) -> bool:
    effects = effects_at(node)
    # Backward ops index with what the forward ops have already accepted.
    may_raise = effects.may_raise and not node.meta.get("backward")
    return bool(effects.written) or effects.random or effects.opaque or may_raise


def _merge_repeated(graph: Graph) -> None:
    seen: dict[Any, Node] = {}
    for node in graph.nodes:
        if node.op == "call_function" and _may_merge(node):
            # A write may lie between two stretches, and a checkpoint must not lend out its insides.
            scope = None if is_free(node) else (node.meta["stretch"], node.meta["checkpoint"])
            key = scope, node.target, repr((node.args, node.kwargs))  # 1, 1.0 and True differ.
            first = seen.setdefault(key, node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _may_merge(node: Node) -> bool:
    if not (switches().cse or is_free(node)):
        return False
    effects = effects_at(node)
    if effects.written or effects.random or effects.opaque:
        return False
    if node.meta.get("result") or node.meta.get("exposed") or "on_data" in node.meta:
        return False  # Two results must not become one tensor, nor two symbols one.
    # Sharing an uninitialised tensor would only keep it alive for longer.
    return is_number(node) or "empty" not in operators.name_of(op_behind(node))
