"""In a loop of `out[i] = f(x[i])`, let the writes wait, so that one graph computes each `f`."""

from torch.fx import Node

from minidynamo.lowering.excerpts import STRETCHES, Nodes
from minidynamo.lowering.graphs import bytes_of, effects_at, is_tensor, owner_of
from minidynamo.tensors import Storage
from minidynamo.tensors.effects import NO_EFFECTS
from minidynamo.tensors.operators import tensors_in

# Compile time grows faster than a graph does, so a long loop is still cut now and then.
_MOST_WAITING = 64


def join_stretches(stretches: list[Nodes]) -> list[Nodes]:
    """The values that wait take memory: an eighth of the inputs' at most, or if small 1 MiB."""
    inputs = next(iter(stretches[0])).graph.find_nodes(op="placeholder")
    total = sum(map(bytes_of, filter(is_tensor, inputs)))
    limit = max(total // 8, min(total, 1 << 20))
    bodies: list[Nodes] = []
    joined: Nodes = {}
    waiting: Nodes = {}
    for body in stretches:
        if next(iter(body)).meta.get("in_place"):
            waiting |= body
        elif joined and _may_overtake(body, joined, waiting, limit):
            joined |= body
            continue
        else:
            joined, waiting = body, {}
        bodies.append(body)
    return bodies


def _may_overtake(body: Nodes, joined: Nodes, waiting: Nodes, limit: int) -> bool:
    """Whether `body` can run as a part of `joined`, before the in-place ops that are waiting."""
    if len(waiting) >= _MOST_WAITING:
        return False
    has_effects = any(effects_at(node) != NO_EFFECTS for node in body)
    if has_effects or any(effects_at(node).opaque for node in waiting):
        return False
    written = {each for node in (*joined, *waiting) for each in effects_at(node).written}
    if any(each in waiting or _is_in(each, written) for each in _read_by(body)):
        return False
    held = [each for each in _read_by(waiting) if each in joined and not _is_in(each, written)]
    return sum(map(bytes_of, filter(is_tensor, held))) <= limit


def _read_by(nodes: Nodes) -> set[Node]:
    return {owner_of(each) for node in nodes for each in node.all_input_nodes}


def _is_in(node: Node, storages: set[Storage]) -> bool:
    return any(each.fake_storage in storages for each in tensors_in(node.meta["val"]))


STRETCHES["joined"] = join_stretches
