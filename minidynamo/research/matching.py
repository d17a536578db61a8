"""Compare a pattern's ATen graph with a place in another (Inductor: `pattern_matcher.py`).

A pattern's constants, casts and views depend on the sizes and dtypes that it was traced at. So
`linkings` looks only at the ops, which is enough to find what the pattern's inputs may be. The
pattern is traced again on those, and `difference` holds that graph to everything. FX's
`SubgraphMatcher` serves for neither: it wants the same views, and `a * b` in the same order.
"""

import math
from collections.abc import Callable, Iterator
from itertools import groupby, islice, product, zip_longest
from typing import Any, NamedTuple, cast

from torch.fx import Graph, Node

from minidynamo.codegen.ops import type_name
from minidynamo.lowering.excerpts import missing_ancestors
from minidynamo.lowering.graphs import is_tensor, metadata_of, op_behind, value_of
from minidynamo.research.rearrangements import MOVES, PERMUTES, chain_to, order_of, permutation_of
from minidynamo.tensors import hint_of, operators
from minidynamo.tensors.operators import Arguments, aten, tensors_in, values_in

Number = Callable[[Any], Any]
"""Applied to each symbolic number. Comparing one that it leaves symbolic adds a guard."""


class Miss(Exception):
    """Why a place is not replaced. Of several, the one with the fewest differences is told."""

    def __init__(self, reason: str, differences: float = 0) -> None:
        self.reason, self.differences = reason, differences


class Link(NamedTuple):
    """An argument of an op in the pattern, and the same argument of `user` in the graph."""

    ours: Any
    theirs: Any
    user: Node
    key: str = "result"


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
    return chain_to(node)[0]


def computes(node: Any) -> bool:
    """Whether it is the node of a tensor, or of a tuple of them."""
    return isinstance(node, Node) and bool(tensors_in(value_of(node)))


def _spellings(node: Node) -> tuple[str, list[Arguments]]:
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
    is_commutative = name in ("mul", "add") and given.get("alpha", 1) == 1
    if is_commutative and computes(given["other"]) and given["other"] is not given["self"]:
        return name, [given, given | {"self": given["other"], "other": given["self"]}]
    return name, [given]


def _kind_of(node: Node) -> str:
    """What stays of an op at any rank."""
    return _spellings(node)[0].replace("bmm", "mm")


def linkings(
    links: list[Link], dead_ends: list[tuple[int, str]], paired: tuple[Any, ...] = ()
) -> Iterator[list[Link]]:
    """Each way to follow these links back to the pattern's inputs, through the same ops.

    Each way that fails is added to `dead_ends`, with the number of ops that it had `paired`.
    """
    sources = ((source_of(x.ours), source_of(x.theirs)) for x in links if computes(x.ours))
    pair = next((x for x in sources if x[0].op != "placeholder" and x not in paired), None)
    if pair is None:
        yield links
        return
    ours, theirs = pair
    if _kind_of(ours) != _kind_of(theirs):
        dead_ends.append((len(paired), _contrast(_kind_of(theirs), _kind_of(ours))))
        return
    wanted = _spellings(ours)[1][0]
    for given in _spellings(theirs)[1]:
        more = [
            Link(one, other, theirs, key)
            for key in wanted | given
            for one, other in zip_longest(values_in(wanted.get(key)), values_in(given.get(key)))
        ]
        if unlike := [link for link in more if computes(link.ours) != computes(link.theirs)]:
            dead_ends.append((len(paired), _other_argument(unlike[0])))
        else:
            yield from linkings(more + links, dead_ends, (*paired, pair))


def _contrast(theirs: Any, ours: Any) -> str:
    return f"it has {theirs} where the pattern has {ours}"


def _other_argument(link: Link) -> str:
    ours, theirs = ("a tensor" if computes(x) else hint_of(value_of(x)) for x in link[:2])
    name, (given, *_) = _spellings(link.user)
    if len(several := values_in(given.get(link.key))) > 1 and not any(map(computes, several)):
        return _contrast(
            f"{name} with {link.key}={[hint_of(value_of(x)) for x in several]}", "others"
        )
    return _contrast(f"{name} with {link.key}={theirs}", ours)


class Outline:
    """The ops of a pattern, as it was traced on its examples."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._found: set[Node] = set()
        """The nodes of the places that have all these ops."""
        self._dead_ends: dict[Node, list[tuple[int, str]]] = {}

    def inputs_at(self, last: Node) -> Iterator[tuple[Choice, ...]]:
        """What its inputs may be if it ends in this node. The likeliest come first."""
        inputs = self.graph.find_nodes(op="placeholder")

        def oddness(choices: tuple[Choice, ...]) -> tuple[int, int, int]:
            pairs = zip(choices, inputs, strict=True)
            ranks = [x.rank - metadata_of(ours).rank for x, ours in pairs if _is_viewed(ours)]
            return len(set(ranks)), sum(map(abs, ranks)), sum(bool(x.view) for x in choices)

        dead_ends = self._dead_ends.setdefault(source_of(last), [])
        for links in linkings([Link(result_of(self.graph), last, last)], dead_ends):
            self._found.update(link.user for link in links)
            options = [(_tensors_for if computes(x) else _numbers_for)(x, links) for x in inputs]
            yield from sorted(islice(product(*options), 20_000), key=oddness)

    def near_misses(self) -> dict[Node, str]:
        """The dead ends that have about them all kinds of op in the pattern. One may be
        missing if the last two ops were right."""
        ops = [x for x in self.graph.nodes if x.op == "call_function" and source_of(x) is x]
        kinds, misses = set(map(_kind_of, ops)), {}
        ends = [(*end, last) for last, each in self._dead_ends.items() for end in each if end[0]]
        for progress, reason, last in sorted(ends, key=lambda each: -each[0]):
            near = {last} - self._found
            for _ in ops:
                near |= {source_of(x) for node in near for x in node.all_input_nodes} - self._found
            if len(kinds - set(map(_kind_of, filter(computes, near)))) < min(progress, 2):
                self._found |= near
                misses[last] = reason
        return misses


def _is_viewed(ours: Node) -> bool:
    return computes(ours) and any(user.target in MOVES for user in ours.users)


def _numbers_for(ours: Node, links: list[Link]) -> Iterator[Choice]:
    """Whatever the graph has where the pattern has the example, or else the example."""
    example = value_of(ours)
    for wanted, given, _, _ in links:
        if repr(wanted) == repr(example):
            yield Choice(given)
        elif example and wanted == 1 / example and hint_of(value_of(given)):
            yield Choice(1 / value_of(given))  # The pattern divides by it.
    yield Choice(example)


def _tensors_for(ours: Node, links: list[Link]) -> Iterator[Choice]:
    """Any view or cast on the way to the operand may be where the pattern begins."""
    operand = next(x.theirs for x in links if computes(x.ours) and source_of(x.ours) is ours)
    for node in reversed(chain_to(operand)):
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


def difference(link: Link, inputs: dict[Node, Any], number: Number) -> str | None:
    """`inputs` has what each input of the pattern is in the graph."""
    if not computes(link.ours):
        return _of_constants(link, number)
    if not is_tensor(link.ours):  # It is a tuple, and the item that is picked has its own link.
        return None
    wanted, found = chain_to(link.ours), chain_to(link.theirs)
    if wanted[0] in inputs:
        wanted[:1] = chain_to(inputs[wanted[0]])
        if wanted[0] is not found[0]:
            return _contrast(" and ".join(sorted([wanted[0].name, found[0].name])), "one tensor")
    if _casts_in(wanted) != _casts_in(found):  # Also for `x * 2` and `x * 2.0`, on integers.
        return _contrast(_casts_in(found), _casts_in(wanted))
    ours, theirs = (metadata_of(each).map(number) for each in link[:2])
    if link.key != "result" and (ours.rank, ours.size) != (theirs.rank, theirs.size):
        return _contrast(theirs, ours)
    order = order_of(wanted, number)
    if wanted != found and (order is None or order != order_of(found, number)):
        return _contrast(f"the elements of {found[0].name} in one order", "another")
    return None


def _casts_in(chain: list[Node]) -> str:
    kinds = (f"{type_name(each.dtype)} on {each.device}" for each in map(value_of, chain))
    return ", cast to ".join(kind for kind, _ in groupby(kinds))


def _of_constants(link: Link, number: Number) -> str | None:
    ours, theirs = (number(value_of(each)) for each in link[:2])
    if link.key == "dim":
        first_and_result = tensors_in([*map(value_of, (link.user.all_input_nodes[0], link.user))])
        rank = max(1, *(each.dim() for each in first_and_result))
        ours, theirs = (each and each % rank for each in (ours, theirs))
    return None if _is_same(ours, theirs) else _other_argument(Link(ours, theirs, *link[2:]))


def _is_same(ours: Any, theirs: Any) -> bool:
    """`x / sqrt(d)` and `x * d**-0.5` may differ in the last place."""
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
