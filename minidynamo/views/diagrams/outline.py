"""Fold the ops of a large graph into a few parts: by module, by line, and where they repeat."""

import functools
import graphlib
import itertools
import math
import operator
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from torch.fx import Node

from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import Location, parse_stack
from minidynamo.views.listings import operation, type_of

MOST_OPS_DRAWN_SINGLY = 16
MOST_PARTS = 14
LONGEST_PERIOD = 100


class Op:
    """A node as it is drawn. One that several kernels compute is drawn in each of them."""

    def __init__(self, node: Node) -> None:
        self.node, self.stack = node, parse_stack(node.stack_trace)
        self.modules: tuple[tuple[str, str], ...] = node.meta.get("modules", ())
        self.is_backward = bool(node.meta.get("backward"))
        self.inputs: list[Op] = []
        self.uses: list[tuple[Op, Node]] = []
        """Each op that reads this one, with the result that it reads."""

    def reads(self, other: "Op", result: Node) -> None:
        self.inputs.append(other)
        other.uses.append((self, result))


@dataclass(eq=False)
class Part:
    """What one box stands for."""

    kind: Literal["op", "kernel", "line", "module", "repeat", "stretch"]
    children: list["Part"] = field(default_factory=list)
    """The rounds of a repeat; for other folded parts, what they were made of."""
    ops: list[Op] = field(default_factory=list)
    depth: int = 0
    """For a module, its place in `Op.modules`."""
    kernel: KernelGenerated | None = None
    line: tuple[Location, ...] = ()
    """The one line that it is headed with, if it has any."""

    def __post_init__(self) -> None:
        self.ops = self.ops or [op for child in self.children for op in child.ops]
        self.line = self.ops[0].stack[-1:] if self.kind == "op" else self.line

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for parts that do the same ops on the same types."""
        return tuple((operation(op.node), type_of(op.node)) for op in self.ops)

    @property
    def likeness(self) -> Hashable:
        """Equal for layers of one class and width. The first may do a little more than the rest."""
        if self.kernel:  # An update has one for each parameter, whatever its shape.
            return self.kernel.ops
        if self.kind != "module" or len(self.ops) <= MOST_OPS_DRAWN_SINGLY:
            return self.signature
        return self.module[1], statistics.mode(type_of(op.node) for op in self.ops)

    @property
    def module(self) -> tuple[str, str]:
        return self.ops[0].modules[self.depth]

    @property
    def model(self) -> "Part":
        """What stands for all of it: of a repeat, the first of its typical rounds."""
        if self.kind != "repeat":
            return self
        typical = statistics.mode(each.signature for each in self.children)
        return next(each for each in self.children if each.signature == typical)

    @property
    def kernels(self) -> list[KernelGenerated]:
        return [x for it in self.children for x in ([it.kernel] if it.kernel else it.kernels)]

    def inside(self) -> list["Part"]:
        return outline(self.children, self.depth + 1) if self.kind == "module" else self.children


def is_pick(node: Node) -> bool:
    """Whether it only takes one result from an op that has several."""
    tail = node.args[0] if node.target is operator.getitem else None
    return isinstance(tail, Node) and tail.op != "placeholder" and type_of(tail).startswith("(")


def ops_of(nodes: Iterable[Node]) -> list[Op]:
    """With the inputs and the output. An op's box also stands for the picks from its results."""
    ops: dict[Node, Op] = {}
    assigned: dict[Node, Op] = {}  # Who reads an array after an assignment to it, reads that.
    for node in nodes:
        if is_pick(node):
            ops[node] = ops[node.all_input_nodes[0]]
        elif node.op != "get_attr":  # A subgraph goes by its name.
            ops[node] = Op(node)
            for each in filter(ops.__contains__, node.all_input_nodes):
                ops[node].reads(assigned.get(each, ops[each]), each)
            if node.target is operator.setitem:
                assigned[node.all_input_nodes[0]] = ops[node]
    return list(dict.fromkeys(ops.values()))


def singly(ops: list[Op]) -> list[Part]:
    return [Part("op", ops=[op]) for op in ops if op.node.op not in ("placeholder", "output")]


def outline(parts: list[Part], depth: int = 0) -> list[Part]:
    """Parts of one op each, folded. They all lie inside the first `depth` of their modules."""
    is_flat = all(len(part.ops[0].modules) <= depth for part in parts)
    if len(parts) <= (MOST_OPS_DRAWN_SINGLY if depth == 0 else MOST_PARTS // 2 * is_flat):
        return parts
    return shortened(list(by_module_and_line(parts, depth)))


Home = tuple[bool, Hashable]
"""Whether it is a module or a line, and which."""


def grouped(parts: list[Part], home: Callable[[Part], Home]) -> list[tuple[Home, list[Part]]]:
    groups: list[tuple[Home, list[Part]]] = []
    latest: dict[Hashable, list[Part]] = {}
    is_scattered = any(part.ops[0].is_backward for part in parts)
    is_interleaved = "val" in parts[0].ops[0].node.meta and flows_one_way(parts, home)
    for key, run in itertools.groupby(parts, home):
        group = [*run]  # Lowering moves views about. A second call would be as long as the first.
        is_lowered_module = key[0] and "val" in group[0].ops[0].node.meta
        is_moved = is_lowered_module and len(latest.get(key, ())) != len(group)
        if key in latest and (is_scattered or is_interleaved or is_moved):
            latest[key] += group
        else:
            latest[key] = group
            groups.append((key, group))
    if is_scattered:  # What is computed again comes early, so go by the gradients alone.
        order = {part: place for place, part in enumerate(parts)}
        groups.sort(key=lambda each: min((not x.ops[0].is_backward, order[x]) for x in each[1]))
    return groups


def flows_one_way(parts: list[Part], home: Callable[[Part], Home]) -> bool:
    """Whether a single box for each home would give no cycle of arrows, as it would for a loop."""
    homes = {op: home(part) for part in parts for op in part.ops}
    sorter = graphlib.TopologicalSorter[Home]()
    for op, own in homes.items():
        sorter.add(own, *{homes.get(each, own) for each in op.inputs} - {own})
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return False
    return True


def in_common(chains: Iterable[tuple[Hashable, ...]]) -> int:
    """How many of their first items are the same in all."""
    columns = zip(*chains, strict=False)
    return len([*itertools.takewhile(lambda column: len({*column}) == 1, columns)])


def modules_around(ops: list[Op]) -> list[str]:
    """The paths of those that all the ops ran in, outermost first."""
    return [path for op in ops[:1] for path, _ in op.modules[: in_common(x.modules for x in ops)]]


def by_module_and_line(parts: list[Part], depth: int) -> Iterator[Part]:
    """A line is one of the function that all parts are in, with whatever that line calls."""
    level = in_common({part.ops[0].stack for part in parts})

    def home(part: Part) -> Home:
        op = part.ops[0]
        return (True, op.modules[depth]) if op.modules[depth:] else (False, op.stack[: level + 1])

    groups = grouped(parts, home)
    for (is_module, _), group in groups:
        is_dominant = len(group) > 0.7 * len(parts)  # A box for nearly all would tell nothing.
        is_one_call = len({(part.ops[0].stack, part.ops[0].modules) for part in group}) == 1
        if is_module and is_dominant:
            yield from by_module_and_line(group, depth + 1)
        elif is_module:
            yield Part("module", group, depth=depth)
        elif is_dominant and not (is_one_call and len(groups) > 1):
            yield from by_module_and_line(group, depth) if len(groups) > 1 else group
        else:
            stack = group[0].ops[0].stack[: level + 1]
            yield Part("line", group, line=stack[-1:]) if group[1:] else group[0]


def shortened(parts: list[Part]) -> list[Part]:
    """Fold what repeats. While that leaves too many, fold the longest stretch of small parts."""
    parts = list(with_repeats(parts))
    large = sum(len(part.ops) for part in parts) / 5  # Such a part keeps its own box.
    runs = [[*run] for _, run in itertools.groupby(parts, lambda part: len(part.ops) > large)]
    for run in sorted(runs, key=len, reverse=True):
        if sum(map(len, runs)) > MOST_PARTS and len(run) > 2:
            size = math.ceil(len(run) / min(math.ceil(len(run) / MOST_PARTS), MOST_PARTS))
            pieces = [run[start : start + size] for start in range(0, len(run), size)]
            run[:] = (Part("stretch", shortened(each)) if each[1:] else each[0] for each in pieces)
    return [part for run in runs for part in run]


def modules_in_common(first: Part, second: Part) -> int:
    return len({*first.ops[-1].modules} & {*second.ops[-1].modules})


def with_repeats(parts: list[Part]) -> Iterator[Part]:
    """Fold the layers of a model and the turns of an unrolled loop, the longest run first."""
    numbers: dict[Hashable, int] = {}
    keys = [numbers.setdefault(part.likeness, len(numbers)) for part in parts]
    covered, period, starts = 0, 0, range(0)
    for step in range(1, min(len(keys) // 2, LONGEST_PERIOD) + 1):
        matches = 0  # How many in a row have been equal to the one `step` before.
        for end in range(step, len(keys)):
            matches = matches + 1 if keys[end] == keys[end - step] else 0
            length, first = (matches // step + 1) * step, end - matches - step + 1
            is_layer = length == 2 and len(parts[first].ops) > MOST_OPS_DRAWN_SINGLY // 2
            is_better = length > covered or (length, step) == (covered, period)
            if length > step and is_better and (length > 4 or is_layer or length > 2 * step):
                covered, period, starts = length, step, range(first, end - length + 2)
    if not covered:
        yield from parts
        return
    start = min(starts, key=lambda at: modules_in_common(parts[at - 1], parts[at]))  # At a layer.
    rounds = [parts[at : at + period] for at in range(start, start + covered, period)]
    yield from with_repeats(parts[:start])
    yield Part("repeat", [Part("stretch", each) if period > 1 else each[0] for each in rounds])
    yield from with_repeats(parts[start + covered :])
