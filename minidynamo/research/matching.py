"""Compare a pattern's ATen graph with a place in another (Inductor: `pattern_matcher.py`).

A pattern's constants, casts and views depend on the sizes and dtypes that it was traced at. So an
`Outline` compares only the ops, to find what the pattern's inputs may be. The pattern is traced
again on those, and a `Comparison` holds that graph to everything. FX's `SubgraphMatcher` serves for
neither: it wants the same views, and the operands of `a * b` in the same order.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from torch.fx import Graph, Node

from minidynamo.lowering.excerpts import missing_ancestors
from minidynamo.lowering.graphs import is_tensor, metadata_of, op_behind, value_of
from minidynamo.research.rearrangements import MOVES, PERMUTES, chain_to, order_of, permutation_of
from minidynamo.tensors import hint_of, operators
from minidynamo.tensors.operators import aten, tensors_in, values_in

_MOVES_AND_CASTS = MOVES | {aten._to_copy.default}
Pairs = dict[Node, Node]
"""For ops of the pattern, those of the graph. For its inputs, an operand there."""


@dataclass
class Miss(Exception):
    """Why a place is not replaced. Of several reasons, the one with most progress is told."""

    reason: str
    progress: float = math.inf


class Choice(NamedTuple):
    """What an input of the pattern may be: a node or a number, or a view that the graph lacks."""

    value: Any
    view: tuple[Any, ...] = ()

    def viewed(self, x: Any) -> Any:
        return self.view[0](x, *self.view[1:]) if self.view else x

    @property
    def rank(self) -> int:
        added = (aten.unsqueeze.default in self.view) - (aten.squeeze.dim in self.view)
        return metadata_of(self.value).rank + added

    @property
    def key(self) -> Any:
        """All that a trace on it depends on."""
        if not computes(self.value):
            return repr(value_of(self.value))
        return metadata_of(self.value).key, self.value.meta.get("requires_grad"), self.view


def result_of(graph: Graph) -> Node:
    return graph.output_node().all_input_nodes[0]


def source_of(node: Node) -> Node:
    return chain_to(node, _MOVES_AND_CASTS)[0]


def computes(node: Any) -> bool:
    """Whether it is the node of a tensor, or of a tuple of them."""
    return isinstance(node, Node) and bool(tensors_in(value_of(node)))


def _spellings(node: Node) -> tuple[str, list[dict[str, Any]]]:
    """The name of its op, and its arguments by name in each order that means the same."""
    if (op := op_behind(node)) is not node.target:
        arguments = dict(zip(("tuple", "index"), node.args, strict=False))
        return "an input" if op is None else "an item", [arguments]
    name, given = operators.name_of(op), operators.bind(op, node.args, node.kwargs)
    given.pop("keepdim", None)  # That is a view, and whoever uses the result compares its shape.
    if name == "pow" and repr(given["exponent"]) in ("2", "2.0"):
        name, given = "mul", {"self": given["self"], "other": given["self"]}
    elif name == "div" and len(given) == 2 and not computes(given["other"]):
        if hint_of(divisor := value_of(given["other"])):
            name, given = "mul", given | {"other": 1 / divisor}
    if name in ("mul", "add") and given.get("alpha", 1) == 1 and computes(given["other"]):
        return name, [given, given | {"self": given["other"], "other": given["self"]}]
    return name, [given]


def _kind_of(node: Node) -> str:
    """What stays of an op at any rank."""
    return _spellings(node)[0].replace("bmm", "mm")


class Outline:
    """The ops of a pattern, as it was traced on its examples."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._found: set[Node] = set()
        """The nodes of the places that have all these ops."""
        self._dead_ends: list[tuple[int, str, Node]] = []

    def inputs_at(self, last: Node) -> Iterator[tuple[Choice, ...]]:
        """What its inputs may be if it ends in this node. The likeliest come first."""
        inputs = self.graph.find_nodes(op="placeholder")

        def oddness(choices: tuple[Choice, ...]) -> tuple[int, int, int]:
            pairs = zip(choices, inputs, strict=True)
            ranks = [x.rank - metadata_of(ours).rank for x, ours in pairs if _is_viewed(ours)]
            return len(set(ranks)), sum(map(abs, ranks)), sum(bool(x.view) for x in choices)

        for pairs in self._pair([(result_of(self.graph), last)], {}, last):
            self._found.update(node for ours, node in pairs.items() if ours not in inputs)
            options = [(_tensors_for if computes(x) else _numbers_for)(x, pairs) for x in inputs]
            yield from sorted(itertools.islice(itertools.product(*options), 20_000), key=oddness)

    def _pair(self, todo: list[tuple[Node, Node]], pairs: Pairs, last: Node) -> Iterator[Pairs]:
        """Each way to go on from `pairs`, so that those in `todo` have the same ops behind them."""
        if not todo:
            yield pairs
            return
        (ours, operand), *rest = todo
        wanted, found = source_of(ours), source_of(operand)
        reason = None
        if wanted.op == "placeholder":
            if (earlier := source_of(pairs.get(wanted, found))) is found:
                yield from self._pair(rest, {wanted: operand} | pairs, last)
            else:
                reason = f"it has {earlier.name} and {found.name} where the pattern has one tensor"
        elif wanted in pairs:  # Whether its two uses agree is found out later.
            yield from self._pair(rest, pairs, last)
        elif _kind_of(wanted) != _kind_of(found):
            reason = f"it has {_kind_of(found)} where the pattern has {_kind_of(wanted)}"
        else:
            first, *orders = (
                [*filter(computes, values_in(each))]
                for each in (_spellings(wanted)[1][0], *_spellings(found)[1])
            )
            if (count := len(orders[0])) != len(first):
                reason = f"the tensors in its {_kind_of(found)} number {count}, not {len(first)}"
            for operands in dict.fromkeys(map(tuple, () if reason else orders)):
                more = [*zip(first, operands, strict=True), *rest]
                yield from self._pair(more, pairs | {wanted: found}, last)
        if reason and pairs:
            self._dead_ends.append((len(pairs), reason, source_of(last)))

    def near_misses(self) -> dict[Node, str]:
        """The dead ends that have about them all kinds of op in the pattern. One may be
        missing if the last two ops were right."""
        ops = [x for x in self.graph.nodes if x.op == "call_function" and source_of(x) is x]
        kinds, misses = set(map(_kind_of, ops)), {}
        for progress, reason, last in sorted(self._dead_ends, key=lambda each: -each[0]):
            near = {last} - self._found
            for _ in ops:
                near |= {source_of(x) for node in near for x in node.all_input_nodes} - self._found
            if len(kinds - set(map(_kind_of, filter(computes, near)))) < min(progress, 2):
                self._found |= near
                misses[last] = reason
        return misses


def _is_viewed(ours: Node) -> bool:
    return computes(ours) and any(user.target in MOVES for user in ours.users)


def _numbers_for(ours: Node, pairs: Pairs) -> Iterator[Choice]:
    """Whatever the graph has where the pattern has the example, or else the example."""
    for user, theirs in pairs.items():
        wanted, given = (_spellings(each)[1][0] for each in (user, theirs))
        for key in (key for key in wanted if key in given and not computes(given[key])):
            if repr(wanted[key]) == repr(value_of(ours)):
                yield Choice(given[key])
            elif value_of(ours) and wanted[key] == 1 / value_of(ours):  # The pattern divides by it.
                yield Choice(1 / value_of(given[key]) if hint_of(value_of(given[key])) else 1)
    yield Choice(value_of(ours))


def _tensors_for(ours: Node, pairs: Pairs) -> Iterator[Choice]:
    """Any view or cast on the way to the operand may be where the pattern begins."""
    chain = chain_to(pairs[ours], _MOVES_AND_CASTS)
    for node in reversed(chain):
        is_returned = any(user.op == "output" for user in node.users)
        is_idle = node.target in MOVES - PERMUTES and _shown(node) == _shown(node.args[0])
        if is_returned or not is_idle:
            yield Choice(node)
            if _is_viewed(ours) and metadata_of(node).rank > 1:  # It may have `k.mT`, and no `k`.
                yield Choice(node, (aten.transpose.int, -2, -1))
            if _is_viewed(ours) and metadata_of(node).rank < metadata_of(ours).rank:
                yield Choice(node, (aten.unsqueeze.default, 0))  # Or have dropped a batch of one.
        if node.target in PERMUTES and (added := _added_dimension(node)) is not None:
            yield Choice(node, (aten.squeeze.dim, added))
        if is_returned:  # Somebody may ask for its gradient, so it must not be bypassed.
            break


def _shown(node: Any) -> str:
    return str(metadata_of(node))


def _added_dimension(node: Node) -> int | None:
    """`einsum` gives each operand the dimensions of the other, and then permutes them."""
    first = chain_to(node, PERMUTES)
    if first[0].target is not aten.unsqueeze.default:
        return None
    dim = cast(int, first[0].args[1]) % metadata_of(node).rank
    for each in first[1:]:
        dim = permutation_of(each).index(dim)
    return dim


@dataclass
class Comparison:
    """Raises a `Miss` at the first difference. `ours` is the pattern's node."""

    inputs: dict[Node, Any]
    """What each input of the pattern is in the graph."""
    number: Callable[[Any], Any]
    """Applied to each symbolic number. Comparing one that it leaves symbolic adds a guard."""
    _equal: set[tuple[Node, Node]] = field(default_factory=set)
    _depth: int = 0

    def _miss(self, theirs: Any, ours: Any, bonus: float = 0) -> Miss:
        progress = len(self._equal) + self._depth + bonus
        return Miss(f"it has {theirs} where the pattern has {ours}", progress)

    def of_nodes(self, ours: Node, theirs: Node) -> None:
        if ours is theirs or (ours, theirs) in self._equal:
            return
        (name, (wanted, *_)), (other, orders) = _spellings(ours), _spellings(theirs)
        if ours.graph is theirs.graph and name != "_to_copy":  # `ours` stands for an input.
            raise self._miss(theirs.name, ours.name)
        if name != other or wanted.keys() != orders[0].keys():
            raise self._miss(other, name)
        missed, depth = [], self._depth + 1
        for given in orders:
            try:
                for key in sorted(wanted, key=lambda key: not computes(wanted[key])):
                    self._depth = depth
                    self._of_arguments(theirs, key, values_in(wanted[key]), values_in(given[key]))
                if is_tensor(ours) and metadata_of(ours).dtype != metadata_of(theirs).dtype:
                    raise self._miss(metadata_of(theirs), metadata_of(ours))  # `* 2` and `* 2.0`
                return self._equal.add((ours, theirs))
            except Miss as miss:
                missed.append(miss)
        raise max(missed, key=lambda each: each.progress)

    def _of_arguments(self, node: Node, key: str, ours: list[Any], theirs: list[Any]) -> None:
        if len(ours) == len(theirs) and all(map(computes, (*ours, *theirs))):
            for pair in zip(ours, theirs, strict=True):
                self._of_operands(*pair)
            return
        ours, theirs = ([self.number(value_of(x)) for x in each] for each in (ours, theirs))
        if key == "dim":
            first_and_result = tensors_in([value_of(node.all_input_nodes[0]), value_of(node)])
            rank = max(1, *(each.dim() for each in first_and_result))
            ours, theirs = ([x and x % rank for x in each] for each in (ours, theirs))
        if len(ours) != len(theirs) or not all(map(_is_same, ours, theirs)):
            shown = [", ".join(str(hint_of(x)) for x in each) for each in (theirs, ours)]
            raise self._miss(f"{_spellings(node)[0]} with {key}={shown[0]}", shown[1], bonus=0.5)

    def _of_operands(self, ours: Node, theirs: Node) -> None:
        wanted, found = chain_to(ours), chain_to(theirs)
        if wanted[0] in self.inputs:
            wanted[:1] = chain_to(self.inputs[wanted[0]])
        self.of_nodes(wanted[0], found[0])
        if is_tensor(ours):
            one, other = (metadata_of(each).map(self.number) for each in (ours, theirs))
            if (one.dtype, one.rank, one.size) != (other.dtype, other.rank, other.size):
                raise self._miss(other, one)
            order = order_of(wanted, self.number)
            if wanted != found and (order is None or order != order_of(found, self.number)):
                raise self._miss(f"the elements of {found[0].name} in one order", "another")
        self._equal.add((ours, theirs))


def _is_same(ours: Any, theirs: Any) -> bool:
    """`x / sqrt(d)` and `x * d**-0.5` may differ in the last place."""
    if tensors_in([ours, theirs]):
        return False
    hints = hint_of(ours), hint_of(theirs)
    if {type(each) for each in hints} == {float} and math.isclose(*hints, rel_tol=1e-15):
        return bool(
            ours == theirs if math.isinf(hints[0]) else abs(ours - theirs) <= 1e-15 * abs(ours)
        )
    return hints[0] == hints[1] and bool(ours == theirs)


def nodes_of_place(last: Node, inputs: list[Node]) -> list[Node]:
    """In order. It is a `Miss` if a step of its work is needed elsewhere too."""
    sources = set(map(source_of, inputs))
    reached = {*sources, *inputs}
    inside = missing_ancestors([last], lambda node: node in reached or not computes(node))
    for node in inside[:-1]:
        if reached.isdisjoint(node.all_input_nodes):
            continue  # A constant can stay for its other users, and so can a mask.
        reached.add(node)
        if source_of(node) in sources:
            continue
        if node.meta["stretch"] != last.meta["stretch"]:
            raise Miss("a write, or the end of a graph, lies within it")
        if any(each.is_floating_point() for each in tensors_in(value_of(node))):
            for user in (each for each in node.users if each not in inside):
                who = "after the graph" if user.op == "output" else f"by {user.name}"
                raise Miss(f"{source_of(node).name} is also used {who}")
    return inside
