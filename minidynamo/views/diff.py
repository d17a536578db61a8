"""`before.diff(after)`: the nodes, kernels and memory traffic in which two explanations differ."""

import difflib
import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule, Node

from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import Location, parse_stack
from minidynamo.lowering import graphs
from minidynamo.settings import name_of
from minidynamo.tensors.operators import aten, tensors_in, values_in
from minidynamo.views.costs import Costs
from minidynamo.views.entries import FOR_KERNELS, Record, counted, few, place
from minidynamo.views.listings import example_of, statement
from minidynamo.views.profiles import Profile
from minidynamo.views.saved_bytes import SavedBytes, saved_bytes
from minidynamo.views.text import section

LEVELS = ("torch", *FOR_KERNELS)
SHOWN = 40
"""How many lines of each part are printed. The attributes of a `Diff` hold everything."""
VARIABLE, DEFINED = re.compile(r"\bv\d+\b"), re.compile(r"^v\d+")


@dataclass(frozen=True)
class ChangedNode:
    level: str
    """One of `LEVELS`."""
    name: str
    op: str
    text: str
    location: Location | None

    def __str__(self) -> str:
        return self.text + (f"  # {place(self.location)}" if self.location else "")


@dataclass(frozen=True)
class Diff:
    removed_nodes: tuple[ChangedNode, ...]
    added_nodes: tuple[ChangedNode, ...]
    removed_kernels: tuple[KernelGenerated, ...]
    added_kernels: tuple[KernelGenerated, ...]
    """A node or kernel that changed is both removed and added. New names are no change."""
    bytes_before: int
    bytes_after: int
    """What kernels and the ops left to ATen read and write, if each graph runs once."""
    saved_before: SavedBytes
    saved_after: SavedBytes
    """The bytes that are kept for the backward pass."""
    profile_before: Profile | None
    profile_after: Profile | None
    """The last that each explanation has measured."""

    def __bool__(self) -> bool:
        changed = self.removed_nodes, self.added_nodes, self.removed_kernels, self.added_kernels
        counts = (self.bytes_before, self.saved_before), (self.bytes_after, self.saved_after)
        return any(changed) or operator.ne(*counts)

    def __str__(self) -> str:
        parts = []
        for level in LEVELS:
            signed = (("-", self.removed_nodes), ("+", self.added_nodes))
            groups = ([f"{s} {n}" for n in nodes if n.level == level] for s, nodes in signed)
            if lines := [line for group in groups for line in few(group, SHOWN)]:
                parts.append(section(f"Nodes of the {level} graphs", lines))
        if lines := few([*self._kernel_lines()], SHOWN):
            parts.append(section("Kernels", lines))
        parts.append(_change("Bytes moved", self.bytes_before, self.bytes_after))
        if self.saved_before or self.saved_after:
            parts.append(_change("Bytes saved for backward", self.saved_before, self.saved_after))
            counts = {"Before": self.saved_before, "After": self.saved_after}
            parts += (f"    {when}: {x.coverage}" for when, x in counts.items() if x.left_out)
        if self.profile_before and self.profile_after:
            parts += _measured_changes(self.profile_before, self.profile_after)
        return "\n".join(parts if self else ["No node or kernel differs.", *parts])

    __repr__ = __str__

    def _kernel_lines(self) -> Iterator[str]:
        def heading(kernel: KernelGenerated) -> str:
            sizes = f"{counted(len(kernel.ops), 'op')}, {counted(kernel.bytes_moved, 'byte')}"
            return f"{kernel.name} ({kernel.target}, {sizes})"

        if len(self.removed_kernels) != len(self.added_kernels):
            yield from (f"- {heading(each)}" for each in self.removed_kernels)
            yield from (f"+ {heading(each)}" for each in self.added_kernels)
            return
        for old, new in zip(self.removed_kernels, self.added_kernels, strict=True):
            yield from (f"- {heading(old)}", f"+ {heading(new)}")
            yield from _changed_statements(old.loops.splitlines(), new.loops.splitlines())


def _changed_statements(old: list[str], new: list[str]) -> Iterator[str]:
    """One statement more or less renumbers all that follow it, which is no change."""
    blanked = ([VARIABLE.sub("v", line) for line in lines] for lines in (old, new))
    matcher = difflib.SequenceMatcher(None, next(blanked), next(blanked), autojunk=False)
    names: dict[str, str] = {}
    for _, start, end, new_start, new_end in matcher.get_opcodes():
        for was, now in itertools.zip_longest(old[start:end], new[new_start:new_end], fillvalue=""):
            was, now = was.strip(), now.strip()
            names.update(zip(DEFINED.findall(now), DEFINED.findall(was), strict=False))
            if was != VARIABLE.sub(lambda found: names.get(found[0], "new"), now):
                yield from (f"{sign}     {x}" for sign, x in (("-", was), ("+", now)) if x)


def _change(title: str, old: int, new: int) -> str:
    if old == new:
        return f"{title}: {old:,}, as before"
    return f"{title}: {old:,} -> {new:,}" + (f" ({new / old - 1:+.0%})" if old else "")


def _measured_changes(old: Profile, new: Profile) -> Iterator[str]:
    """Kernels change their names and their ops, so times are compared line by line."""
    yield _change("FLOPs", old.flops, new.flops)
    yield _change("Peak bytes", old.peak_bytes, new.peak_bytes)
    yield _change("Microseconds", round(old.seconds * 1e6), round(new.seconds * 1e6))
    before, after = Counter[str](), Counter[str]()
    for times, profile in ((before, old), (after, new)):
        for row in profile.rows:
            times[row.where] += round(row.seconds * 1e6)
    lines = sorted(before | after, key=lambda line: -abs(after[line] - before[line]))
    changes = [_change(line, before[line], after[line]) for line in lines]
    yield section("Microseconds by source line", few(changes, 10))


def diff(old: Record, new: Record) -> Diff:
    removed, added = list[ChangedNode](), list[ChangedNode]()
    for level in LEVELS:
        gone, fresh = _unmatched(_nodes(old, level), _nodes(new, level))
        removed += [_describe(node, level) for node in gone]
        added += [_describe(node, level) for node in fresh]
    saved = saved_bytes(old), saved_bytes(new)
    kernels = _kernels_only_in(old, new), _kernels_only_in(new, old)
    profiles = (getattr(each, "last_profile", None) for each in (old, new))
    totals: Any = _bytes(old), _bytes(new), *saved, *profiles
    return Diff(tuple(removed), tuple(added), *kernels, *totals)


def _nodes(record: Record, level: str) -> list[Node]:
    parts = (part for graph in record.graphs_at(level) for part in graph.module.modules())
    return [node for part in parts if isinstance(part, GraphModule) for node in part.graph.nodes]


def _unmatched(old: list[Node], new: list[Node]) -> tuple[list[Node], list[Node]]:
    """Nodes match if they do the same, to inputs that match or that are themselves new."""

    def key(node: Node) -> tuple[str, ...]:
        kinds = [f"{each.dtype}{[*each.shape]}" for each in tensors_in(example_of(node))]
        if node.op == "placeholder":
            return node.op, *kinds
        return node.op, _op(node), graphs.call_of(node, name=lambda _: ...)[1], *kinds

    matcher = difflib.SequenceMatcher(None, [*map(key, old)], [*map(key, new)], autojunk=False)
    blocks = matcher.get_matching_blocks()
    pairs = {old[a + n]: new[b + n] for a, b, size in blocks for n in range(size)}
    taken = set(pairs.values())

    def is_rewired(first: Node, second: Node) -> bool:
        arguments = (values_in((each.args, each.kwargs)) for each in (first, second))
        return any(
            isinstance(a, Node) and a in pairs and b in taken and pairs[a] is not b
            for a, b in zip(*arguments, strict=True)
        )

    same = {node for pair in pairs.items() if not is_rewired(*pair) for node in pair}
    changed = {node for node in old + new if node not in same and node.op.startswith("call")}
    return [node for node in old if node in changed], [node for node in new if node in changed]


def _op(node: Node) -> str:
    is_named = isinstance(node.target, str) or hasattr(node.target, "namespace")
    return str(node.target) if is_named else name_of(node.target)


def _describe(node: Node, level: str) -> ChangedNode:
    location = next(reversed(parse_stack(node.stack_trace)), None)
    return ChangedNode(level, node.name, _op(node), statement(node, node.name), location)


def _kernels_only_in(record: Record, other: Record) -> tuple[KernelGenerated, ...]:
    def key(kernel: KernelGenerated) -> tuple[str, str]:
        return kernel.target, re.sub(r"\b(load|store) \w+", r"\1", kernel.loops)

    spare, found = Counter(map(key, other.of_kind(KernelGenerated))), []
    for kernel in record.of_kind(KernelGenerated):
        spare[key(kernel)] -= 1
        if spare[key(kernel)] < 0:
            found.append(kernel)
    return tuple(found)


def _bytes(record: Record) -> int:
    total = sum(kernel.bytes_moved for kernel in record.of_kind(KernelGenerated))
    for graph in record.graphs_at(*FOR_KERNELS):
        fused = {name for kernel in graph.kernels for name in kernel.nodes}
        left = (node for name, node in graph.nodes.items() if name not in fused)
        # A `copy_` is mostly planned away.
        total += sum(Costs().bytes_of(x) for x in left if x.target is not aten.copy_.default)
    return total
