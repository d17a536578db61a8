"""See through the ops that only move elements about, as `matmul` and `einsum` lower to.

Two chains of them from one tensor are the same if they give its elements in the same order. That
order is a list of loops over the tensor as if it were contiguous, each with a count and a stride.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from minidynamo.lowering.graphs import metadata_of
from minidynamo.tensors.operators import aten, overloads

Loops = list[tuple[Any, Any]]
RESHAPES = frozenset(overloads("view.default _unsafe_view.default squeeze unsqueeze clone alias"))
PERMUTES = frozenset(overloads("permute t transpose.int"))
MOVES = RESHAPES | PERMUTES | {aten.expand.default}
CASTS = frozenset([aten._to_copy.default])


def chain_to(node: Node, through: frozenset[Any] = MOVES | CASTS) -> list[Node]:
    """The node that computes the elements, each of those ops after it, and this node."""
    chain = [node]
    while chain[0].target in through:
        chain.insert(0, chain[0].all_input_nodes[0])
    return chain


def permutation_of(node: Node) -> list[int]:
    """For each of its dimensions, which one of its argument's that is."""
    dims, given = [*range(metadata_of(node).rank)], list[Any](node.args[1:])
    if node.target is aten.permute.default:
        return [dims[each] for each in given[0]]
    if dims:
        first, second = given or (0, -1)
        dims[first], dims[second] = dims[second], dims[first]
    return dims


def undo(chain: list[Node], result: torch.Tensor) -> torch.Tensor:
    """What its first node holds if its last holds this. There must be no `expand` in it."""
    for before, node in reversed([*itertools.pairwise(chain)]):
        if node.target in PERMUTES:
            dims = permutation_of(node)
            result = result.permute([*map(dims.index, sorted(dims))])
        else:
            result = result.reshape(metadata_of(before).size)
    return result


def order_of(chain: list[Node], number: Callable[[Any], Any]) -> Loops | None:
    """None if no loops can tell it. `number` is applied to each size."""
    shapes = [[*map(number, metadata_of(node).size)] for node in chain]
    loops = _merged([(number(metadata_of(chain[0]).numel), 1)])
    for node, before, after in zip(chain[1:], shapes, shapes[1:], strict=False):
        if node.target in RESHAPES | CASTS:
            continue
        if (dims := _by_dimension(loops, before)) is None:
            return None
        if node.target in PERMUTES:
            dims = [dims[each] for each in permutation_of(node)]
        else:
            dims = [[]] * (len(after) - len(dims)) + dims
            dims = [each or [(size, 0)] for each, size in zip(dims, after, strict=True)]
        loops = _merged([loop for each in dims for loop in each])
    return loops


def _by_dimension(loops: Loops, shape: list[Any]) -> list[Loops] | None:
    left, dims = list(loops), list[Loops]()
    for size in reversed(shape):
        dims.insert(0, [])
        while size != 1:
            count, stride = left.pop()
            taken = size if size < count else count
            if taken == 0 or size % taken != 0 or count % taken != 0:
                return None
            left += _merged([(count // taken, stride * taken)])
            dims[0].insert(0, (taken, stride))
            size = size // taken
    return dims


def _merged(loops: Loops) -> Loops:
    merged: Loops = []
    for count, stride in loops:
        if merged and merged[-1][1] == count * stride:
            merged[-1] = merged[-1][0] * count, stride
        elif count != 1:
            merged.append((count, stride))
    return merged
