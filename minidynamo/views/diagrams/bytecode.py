"""Draw each function's control flow, with the parts that were traced and the breaks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graphviz import Digraph

from minidynamo.events import Event
from minidynamo.events.tracing import Location
from minidynamo.views import drawing
from minidynamo.views.drawing import (
    Diagram,
    Row,
    add_box,
    bold,
    clipped,
    code,
    label,
    literal,
    note,
    panel,
    source,
    wrapped,
)
from minidynamo.views.entries import (
    compiled_entries,
    counted,
    is_ours,
    of_kind,
    place,
    traced_nodes,
    why_it_breaks,
)
from minidynamo.views.step_recording import Listing, SegmentTraced

MOST_INSTRUCTIONS = 90
"""A longer function is drawn line by line."""
MOST_LINES = 14
MOST_INLINED = 4
MEANINGS = {
    drawing.COMPUTED: "traced",
    drawing.STOPPED: "graph break: runs natively",
    drawing.OMITTED: "not traced",
    drawing.SOURCE: "your line",
}


@dataclass(eq=False)
class Function:
    """What all traces together did in one code object. The keys are indices of instructions."""

    listing: Listing
    traced: set[int] = field(default_factory=set)
    starts: dict[int, str] = field(default_factory=dict)
    breaks: dict[int, str] = field(default_factory=dict)
    nodes: dict[int, list[str]] = field(default_factory=dict)
    """The ops that an instruction added to a graph, the first time that it added any."""
    times: Counter[int] = field(default_factory=Counter)
    """How often it added any in one trace. A recompile is no turn of a loop."""
    inlined: dict[int, str] = field(default_factory=dict)

    @property
    def op_count(self) -> int:
        return sum(len(names) * self.times[index] for index, names in self.nodes.items())

    def line(self, index: int) -> Location:
        return self.listing.location._replace(line=self.listing.instructions[index].line)

    def blocks(self, by_line: bool) -> list[range]:
        """Basic blocks, cut at the breaks too. By line, only breaks and loops with ops cut."""
        instructions = self.listing.instructions
        firsts = {0, *self.starts, *self.breaks, *(index + 1 for index in self.breaks)}
        for index, each in enumerate(instructions):
            if by_line:
                body = range(index + 1 if each.target is None else each.target, index + 1)
                if not self.nodes.keys().isdisjoint(body):
                    firsts |= {body.start, body.stop}
                continue
            firsts |= {at for at in (each.target, each.handler) if at is not None}
            is_last_traced = index in self.traced and index + 1 not in self.traced
            if each.target is not None or not each.falls_through or is_last_traced:
                firsts.add(index + 1)
        return [range(*ends) for ends in itertools.pairwise(sorted({*firsts, len(instructions)}))]

    def remark(self, indices: Sequence[int]) -> str:
        nodes = [name for index in indices for name in self.nodes.get(index, [])]
        made = ", ".join(nodes) if len(nodes) == 1 else counted(len(nodes), "op")
        times = max((self.times[index] for index in indices), default=0)
        return f"  → {made}" + f" {drawing.TIMES}{times}" * (times > 1) if nodes else ""

    def instruction_rows(self, block: range) -> Iterator[Row]:
        for line, indices in itertools.groupby(block, self.line):
            yield source(clipped(drawing.numbered(line), 40))
            for index in indices:
                text = clipped(f"{index:>2} {self.listing.instructions[index]}", 32)
                inlined = f"  inlines {self.inlined[index]}" if index in self.inlined else ""
                yield code(text, 10), note(self.remark([index]) or clipped(inlined, 24))

    def line_rows(self, block: range) -> Iterator[Row]:
        lines: dict[Location, list[int]] = defaultdict(list)
        for index in block:
            if index in self.traced or index in self.breaks:
                lines[self.line(index)].append(index)
        is_short = len(self.listing.instructions) <= MOST_INSTRUCTIONS // 2
        busy = [
            line for n, line in enumerate(lines) if self.remark(lines[line]) or not n or is_short
        ]
        shown = sorted(busy[:MOST_LINES])
        for line in shown:
            yield code(clipped(drawing.numbered(line), 48), 10), note(self.remark(lines[line]))
        traced = sum(map(len, lines.values()))
        others = f"; {counted(len(lines) - len(shown), 'more line')}" * (len(shown) < len(lines))
        yield note(f"{traced} of {counted(len(block), 'instruction')} traced{others}")

    def draw(self, canvas: Digraph, name: str, by_line: bool) -> None:
        blocks = self.blocks(by_line)
        boxes = {index: f"{name}_{block.start}" for block in blocks for index in block}
        arrows: dict[tuple[str, str], tuple[str, bool]] = {}
        for block in blocks:
            first = block.start
            style = drawing.OMITTED if self.traced.isdisjoint(block) else drawing.COMPUTED
            rows: list[Row] = [bold(self.starts[first])] if first in self.starts else []
            rows += self.line_rows(block) if by_line else self.instruction_rows(block)
            if first in self.breaks:
                style = drawing.STOPPED
                rows += map(literal, wrapped(self.breaks[first], 26, 5))
            table = label(rows, "left", padding=1)
            add_box(canvas, boxes[first], table, style, map(self.line, block))
            for index in block:
                each = self.listing.instructions[index]
                ways = {"jump": each.target, "": index + 1 if each.falls_through else None}
                for way, target in ({"exception": each.handler} | ways).items():
                    is_inside = target in block and not (way == "jump" and target == first)
                    if target is not None and target in boxes and not is_inside:
                        is_taken = {index, target} <= self.traced | {*self.breaks}
                        arrows[boxes[index], boxes[target]] = way, is_taken
        for (tail, head), (way, is_taken) in arrows.items():
            canvas.edge(
                tail, head, f"<{note(f' {way}')}>", **({} if is_taken else drawing.NOT_TAKEN)
            )


def functions_of(record: Sequence[Event]) -> list[Function]:
    functions: dict[Listing, Function] = {}

    def function(listing: Listing) -> Function:
        return functions.get(listing) or functions.setdefault(listing, Function(listing))

    for frame, events in compiled_entries(record):
        for segment in of_kind(events, SegmentTraced):
            root = function(segment.listing)
            root.starts[segment.start] = frame.name if frame.start else "start"
            if segment.stop is not None:
                root.breaks[segment.stop] = why_it_breaks(frame)
            inputs = {node.name for node in traced_nodes(events) if node.op == "placeholder"}
            running: list[tuple[Function, int, list[str]]] = []  # The calls that are being inlined.
            times = Counter[tuple[Function, int]]()
            for step in segment.steps:
                del running[step.depth :]
                if running and not step.listing.is_library:
                    running[-1][0].inlined[running[-1][1]] = step.listing.location.function
                running.append((function(step.listing), step.at, []))
                running[-1][0].traced.add(step.at)
                for name in step.nodes:
                    for caller, index, made in running * (name not in inputs):
                        times[caller, index] += not made
                        caller.times[index] = max(caller.times[index], times[caller, index])
                        made.append(name)
                        caller.nodes.setdefault(index, made)
    return [*functions.values()]


def fits_sideways(functions: list[Function]) -> bool:
    """A few long blocks suit a slide from left to right. Many short ones would make a ribbon."""
    blocks = [each.blocks(by_line=False) for each in functions]
    width = 14 * max(map(len, blocks), default=0)  # Both in rows of text.
    return width <= 2.4 * sum(max(map(len, each)) + 8 for each in blocks)


def draw_bytecode(record: Sequence[Event], fold: bool) -> Diagram:
    functions = [each for each in functions_of(record) if not is_ours(each.listing.location)]
    roots = [each for each in functions if each.starts]
    inlined = [each for each in functions if each.nodes and not each.starts]
    own = [each for each in inlined if not each.listing.is_library]
    inlined = own if own or roots else inlined
    if fold:  # A wrapper has all its ops come from one instruction, and shows little.
        inlined.sort(key=lambda each: (len(each.nodes) < 3, -each.op_count))
        del inlined[MOST_INLINED:]
    functions = [each for each in functions if each in roots or each in inlined]
    by_line = fold and any(len(each.listing.instructions) > MOST_INSTRUCTIONS for each in functions)

    is_sideways = not by_line and fits_sideways(functions)
    diagram = Diagram.blank("bytecode", "LR" if is_sideways else "TB")
    diagram.graph_attr["ranksep"] = "0.22"
    for number, each in enumerate(functions[::-1] if is_sideways else functions):
        where = place(each.listing.location) + ("" if each.starts else ", inlined")
        heading: list[Row] = [(bold(each.listing.qualified_name), note(f"  {where}"))]
        with panel(diagram, f"function{number}", heading) as cluster:
            each.draw(cluster, f"function{number}", by_line)
    diagram.tile(1000 if is_sideways else 2 if len(functions) <= 4 else 3)
    return diagram.finish(MEANINGS, "→ names the ops that went into the graph")
