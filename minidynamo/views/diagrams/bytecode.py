"""Draw each function's control flow, with the parts that were traced and the breaks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from minidynamo.events.tracing import Location
from minidynamo.views import drawing
from minidynamo.views.drawing import Diagram, Row, bold, clipped, code, literal, note, wrapped
from minidynamo.views.entries import Record, counted, is_ours, place, why_it_breaks
from minidynamo.views.step_recording import Listing, SegmentTraced
from minidynamo.views.steps import traces_of

MOST_INSTRUCTIONS = 90
"""A longer function is drawn line by line."""
MOST_LINES = 14
MOST_INLINED = 4
MOST_ABREAST = 6
"""So many blocks suit a slide from left to right. More would make a ribbon."""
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


def functions_of(record: Record) -> list[Function]:
    functions: dict[Listing, Function] = {}

    def enter(listing: Listing) -> Function:
        return functions.get(listing) or functions.setdefault(listing, Function(listing))

    for entry, steps in traces_of(record):
        for segment in entry.of_kind(SegmentTraced)[-1:]:
            root = enter(segment.listing)
            root.starts[segment.start] = entry.frame.name if entry.frame.start else "start"
            if segment.stop is not None:
                root.breaks[segment.stop] = why_it_breaks(entry.frame)
        running: list[tuple[Function, int, list[str]]] = []  # The calls that are being inlined.
        times = Counter[tuple[Function, int]]()
        for step in steps:
            running[step.depth :] = [(enter(step.listing), step.at, [])]
            functions[step.listing].traced.add(step.at)
            for node in (each for each in step.nodes if each.op != "placeholder"):
                for caller, index, made in running:
                    times[caller, index] += not made
                    caller.times[index] = max(caller.times[index], times[caller, index])
                    made.append(node.name)
                    caller.nodes.setdefault(index, made)
    return [*functions.values()]


def blocks_of(function: Function, by_line: bool) -> list[range]:
    """Basic blocks, cut at the breaks too. By line, only breaks and loops with ops cut."""
    instructions = function.listing.instructions
    firsts = {0, *function.starts, *function.breaks, *(index + 1 for index in function.breaks)}
    for index, each in enumerate(instructions):
        if by_line:
            body = range(index + 1 if each.target is None else each.target, index + 1)
            if not function.nodes.keys().isdisjoint(body):
                firsts |= {body.start, body.stop}
            continue
        firsts |= {at for at in (each.target, each.handler) if at is not None}
        is_last_traced = index in function.traced and index + 1 not in function.traced
        if each.target is not None or not each.falls_through or is_last_traced:
            firsts.add(index + 1)
    return [range(*ends) for ends in itertools.pairwise(sorted({*firsts, len(instructions)}))]


def remark(function: Function, indices: Sequence[int]) -> str:
    nodes = [name for index in indices for name in function.nodes.get(index, [])]
    made = ", ".join(nodes) if len(nodes) == 1 else counted(len(nodes), "op")
    times = max((function.times[index] for index in indices), default=0)
    return f"  → {made} {drawing.TIMES}{times}" if times > 1 else f"  → {made}" if nodes else ""


def instruction_rows(function: Function, block: range) -> Iterator[Row]:
    instructions = function.listing.instructions
    for line, indices in itertools.groupby(block, lambda index: instructions[index].location):
        yield drawing.source(clipped(drawing.numbered(line), 40))
        for index in indices:
            text = clipped(f"{index:>2} {instructions[index]}", 32)
            yield code(text, 10), note(remark(function, [index]))


def line_rows(function: Function, block: range) -> Iterator[Row]:
    lines: dict[Location, list[int]] = defaultdict(list)
    for index in block:
        if index in function.traced or index in function.breaks:
            lines[function.listing.instructions[index].location].append(index)
    is_short = len(function.listing.instructions) <= MOST_INSTRUCTIONS // 2
    busy = [x for n, x in enumerate(lines) if remark(function, lines[x]) or not n or is_short]
    shown = sorted(busy[:MOST_LINES])
    for line in shown:
        yield code(clipped(drawing.numbered(line), 48), 10), note(remark(function, lines[line]))
    traced = sum(map(len, lines.values()))
    others = f"; {counted(len(lines) - len(shown), 'more line')}" if len(shown) < len(lines) else ""
    yield note(f"{traced} of {counted(len(block), 'instruction')} traced{others}")


def draw_function(canvas: Diagram, name: str, function: Function, by_line: bool) -> None:
    blocks, instructions = blocks_of(function, by_line), function.listing.instructions
    boxes = {index: f"{name}_{block.start}" for block in blocks for index in block}
    arrows: dict[tuple[str, str], tuple[str, bool]] = {}
    for block in blocks:
        first = block.start
        style = drawing.OMITTED if function.traced.isdisjoint(block) else drawing.COMPUTED
        rows: list[Row] = [bold(function.starts[first])] if first in function.starts else []
        rows += line_rows(function, block) if by_line else instruction_rows(function, block)
        if first in function.breaks:
            style = drawing.STOPPED
            rows += map(literal, wrapped(function.breaks[first], 26, 5))
        lines = (instructions[index].location for index in block)
        canvas.box(boxes[first], rows, style, lines, align="left", padding=1)
        for index in block:
            each = instructions[index]
            ways = {"jump": each.target, "": index + 1 if each.falls_through else None}
            for way, target in ({"exception": each.handler} | ways).items():
                is_inside = target in block and not (way == "jump" and target == first)
                if target is not None and target in boxes and not is_inside:
                    is_taken = {index, target} <= {*function.traced, *function.breaks}
                    arrows[boxes[index], boxes[target]] = way, is_taken
    for (tail, head), (way, is_taken) in arrows.items():
        canvas.edge(tail, head, f"<{note(f' {way}')}>", **({} if is_taken else drawing.NOT_TAKEN))


def op_count(function: Function) -> int:
    return sum(len(names) * function.times[index] for index, names in function.nodes.items())


def draw_bytecode(record: Record, fold: bool) -> Diagram:
    functions = [x for x in functions_of(record) if not is_ours(x.listing.location)]
    roots = [each for each in functions if each.starts]
    inlined = [each for each in functions if each.nodes and not each.starts]
    own = [each for each in inlined if not each.listing.is_library]
    inlined = own if own or roots else inlined
    if fold:  # A wrapper has all its ops come from one instruction, and shows little.
        inlined.sort(key=lambda each: (len(each.nodes) < 3, -op_count(each)))
        del inlined[MOST_INLINED:]
    functions = [each for each in functions if each in roots or each in inlined]
    by_line = fold and any(len(each.listing.instructions) > MOST_INSTRUCTIONS for each in functions)

    is_sideways = not by_line and all(len(blocks_of(x, False)) <= MOST_ABREAST for x in functions)
    diagram = Diagram.blank("bytecode", "LR" if is_sideways else "TB", ranksep="0.22")
    for number, each in enumerate(functions[::-1] if is_sideways else functions):
        where = place(each.listing.location) + ("" if each.starts else ", inlined")
        heading: list[Row] = [(bold(each.listing.qualified_name), note(f"  {where}"))]
        with diagram.panel(f"function{number}", heading) as cluster:
            draw_function(cluster, f"function{number}", each, by_line)
    abreast = 1000 if is_sideways else 2 if len(functions) <= 4 else 3
    return diagram.finish(MEANINGS, "→ names the ops that went into the graph", abreast=abreast)
