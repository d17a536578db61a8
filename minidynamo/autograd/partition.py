"""Choose what the forward pass saves, and what the backward pass computes again.

A pointwise op that fuses into a backward loop costs almost nothing to repeat, while a saved
tensor costs memory and a trip there and back. Every path from a value that cannot be recomputed
to the backward pass must hold a saved tensor, so the best choice is a minimum cut, with bytes as
capacities (PyTorch: `min_cut_rematerialization_partition`). A policy or a budget changes the
capacities: see saving.py.
"""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping

from torch.fx import Node

from minidynamo.autograd.same_bits import met_by_their_originals
from minidynamo.lowering import graphs
from minidynamo.lowering.aliases import Memory
from minidynamo.lowering.excerpts import missing_ancestors
from minidynamo.lowering.graphs import CannotLower, is_number, maker_of, op_behind, owner_of
from minidynamo.settings import switches
from minidynamo.tensors import operators
from minidynamo.tensors.size_rules import is_pointwise

_ALSO_CHEAP = {"_to_copy", "clone", "copy", "fill", "tril", "triu"}
# These fuse with the ops that feed them, though they are not worth repeating themselves.
_FUSED_CONSUMERS = {"sum", "mean", "_softmax_backward_data", "_log_softmax_backward_data"}
_LAST_RESORT = 1 << 48


def choose_saved(
    forward: Collection[Node],
    backward: Collection[Node],
    gradients: list[Node],
    written: Mapping[Node, Memory],
    prices: Mapping[Node, float],
) -> list[Node]:
    """The forward values to save. `written` holds the inputs whose old values are gone by then.

    `prices` says of some ops how many bytes it is worth not to run them again. Below zero, their
    results are saved only if nothing else will do.
    """
    needed = dict.fromkeys(forward_values_used(backward, gradients))
    # Recomputing what a matmul reads would take a pass over memory of its own.
    materialised = set(forward_values_used((node for node in backward if not _fuses(node)), ()))
    # What a checkpoint is given, and what it gives to a later backward op, eager keeps as well.
    crossing = {
        owner
        for node in (*forward, *backward)
        if _region(node) is not None or node.meta.get("backward")
        for owner in map(owner_of, _tensor_arguments(node))
        if _region(owner) != _region(node)
    }

    computed_once = {node for node in forward if prices.get(maker_of(node)) == math.inf}
    lets_go = any(price < math.inf for price in prices.values())

    def is_private_to_checkpoint(node: Node) -> bool:
        is_kept = node in crossing or node in computed_once
        return _region(node) is not None and not is_kept and not is_drawn(node)

    def is_worth_repeating(node: Node) -> bool:
        if not (switches().recomputation or node.meta.get("exposed")):  # That cannot be saved.
            return False
        if not _is_cheap(node) or is_drawn(node) or node.meta.get("result"):
            return False
        arguments = _tensor_arguments(node)
        if any(_region(owner_of(each)) is not None for each in arguments):
            return False  # One checkpoint must not set off the recomputation of another.
        return node not in materialised or not arguments

    def cost_to_repeat(node: Node) -> float:
        if graphs.is_free(node):
            return 0
        if node in computed_once or any(owner_of(x) in written for x in node.all_input_nodes):
            return math.inf
        if is_private_to_checkpoint(node) or is_worth_repeating(node):
            return 0
        if node.target is operator.getitem and maker_of(node) in prices:
            return 0
        return max(prices.get(node, math.inf), 0)

    def cost_to_save(node: Node) -> float:
        if graphs.is_free(node) or is_private_to_checkpoint(node):
            return math.inf
        if not graphs.is_tensor(node) or node.meta.get("exposed"):
            return math.inf
        is_unwanted = prices.get(maker_of(node), 0) < 0
        cost = graphs.bytes_of(node) + 1 + (_LAST_RESORT if is_unwanted else 0)
        if node.op == "placeholder" or node.meta.get("result"):
            # It costs nothing. But unless eager keeps it too, the caller is free to write to it.
            # Whoever asks for more to be recomputed gives that up for inputs, as with a checkpoint.
            kept_by_eager = node in needed or node in crossing
            if node in written and written[node].contents is not node:
                return math.inf
            if lets_go and node.op == "placeholder":
                return 0 if kept_by_eager else 1
            return (cost if lets_go else 0) if kept_by_eager else math.inf
        return cost

    while True:
        saved = _minimum_cut(needed, cost_to_repeat, cost_to_save)
        if not (met := met_by_their_originals(forward, backward, saved)):
            return saved
        computed_once.update(met)


def forward_values_used(backward: Iterable[Node], gradients: Iterable[Node]) -> list[Node]:
    """What eager autograd would save."""
    used = [argument for node in backward for argument in _tensor_arguments(node)]
    owners = (owner_of(node) for node in (*used, *gradients) if not is_number(node))
    return [node for node in dict.fromkeys(owners) if not node.meta.get("backward")]


def _tensor_arguments(node: Node) -> list[Node]:
    """A number that was read from a tensor is read again, and so counts as that tensor."""
    arguments = node.all_input_nodes
    numbers = missing_ancestors(arguments, lambda each: not is_number(each))
    read_from = [x for each in numbers if "on_data" in each.meta for x in each.all_input_nodes]
    return [each for each in (*arguments, *read_from) if not is_number(each)]


def _is_cheap(node: Node) -> bool:
    op = op_behind(node)
    if op is not node.target or not graphs.is_tensor(node):
        return False
    return operators.name_of(op) in _ALSO_CHEAP or operators.is_factory(op) or is_pointwise(op)


def _fuses(node: Node) -> bool:
    op = op_behind(node)
    return _is_cheap(node) or (op is not None and operators.name_of(op) in _FUSED_CONSUMERS)


def _region(node: Node) -> int | None:
    return None if node.op == "placeholder" else node.meta["checkpoint"]


def is_drawn(node: Node) -> bool:
    """Running it again would give other values, so even a checkpoint keeps it."""
    effects = graphs.effects_at(maker_of(node))
    return effects.random or effects.opaque


# Each node is two vertices, `(node, _AFTER)` and `(node, _BEFORE)`, joined by an edge whose
# capacity is the cost of saving it. Flow runs against the data: from the backward pass
# to `_END`, which each node reaches by an edge whose capacity is the cost of computing it again.

_AFTER, _BEFORE = 0, 1
Vertex = tuple[Node | None, int]
_END: Vertex = (None, 0)
Cost = Callable[[Node], float]


def _minimum_cut(needed: Collection[Node], cost_to_repeat: Cost, cost_to_save: Cost) -> list[Node]:
    room: dict[Vertex, dict[Vertex, float]] = defaultdict(dict)
    nodes: dict[Node, None] = {}
    stack = list(needed)
    while stack:
        if (node := stack.pop()) not in nodes:
            nodes[node] = None
            room[node, _AFTER][node, _BEFORE] = cost_to_save(node)
            room[node, _BEFORE][_END] = cost_to_repeat(node)
            if room[node, _BEFORE][_END] < math.inf:
                stack += (arguments := _tensor_arguments(node))
                room[node, _BEFORE] |= {(each, _AFTER): math.inf for each in arguments}

    # Push flow from each needed value until none gets through (Edmonds and Karp). What a failed
    # search has seen can never reach the end again, so no later search enters it.
    stuck: set[Vertex] = set()
    for node in needed:
        while path := _find_path(room, (node, _AFTER), stuck):
            flow = min(room[a][b] for a, b in path)
            if flow == math.inf:
                raise CannotLower("its backward pass needs a value that has been overwritten")
            for a, b in path:
                room[a][b] -= flow
                room[b][a] = room[b].get(a, 0) + flow
    return [node for node in nodes if (node, _AFTER) in stuck and (node, _BEFORE) not in stuck]


def _find_path(
    room: dict[Vertex, dict[Vertex, float]], start: Vertex, stuck: set[Vertex]
) -> list[tuple[Vertex, Vertex]]:
    came_from, queue = {start: start}, deque([start])
    while queue and _END not in came_from:
        vertex = queue.popleft()
        for neighbour, left in room[vertex].items():
            if left > 0 and neighbour not in came_from and neighbour not in stuck:
                came_from[neighbour] = vertex
                queue.append(neighbour)
    if _END not in came_from:
        stuck.update(came_from)
        return []
    path, vertex = [], _END
    while vertex != start:
        path.append((came_from[vertex], vertex))
        vertex = came_from[vertex]
    return path
