"""Draw what really ran: a card for each cache entry, joined by the hand-offs between them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from graphviz import Digraph

from minidynamo.events import Event
from minidynamo.events.tracing import (
    FrameCompiled,
    GraphCaptured,
    Location,
    Recompiled,
    parse_stack,
)
from minidynamo.views import drawing, folding
from minidynamo.views.calls import Call, Segment, calls_of
from minidynamo.views.drawing import (
    TIMES,
    Diagram,
    Row,
    abridged,
    add_box,
    bold,
    clipped,
    code,
    label,
    literal,
    note,
    source,
    wrapped,
)
from minidynamo.views.entries import (
    compiled_entries,
    counted,
    is_ours,
    of_kind,
    place,
    title,
    traced_nodes,
    why_it_breaks,
)
from minidynamo.views.guard_records import GuardKind
from minidynamo.views.listings import operation, statement
from minidynamo.views.records import BreakStubRecord
from minidynamo.views.step_recording import SegmentTraced

WIDTH, COLUMN = 56, 32
MOST_ROWS = 5
"""In each section of a card."""
MEANINGS = {
    drawing.COMPUTED: "compiled",
    drawing.SOURCE: "your lines",
    drawing.STOPPED: "graph break: one instruction runs natively",
    drawing.OMITTED: "not compiled",
}

Entries = list[tuple[FrameCompiled, tuple[Event, ...]]]


def shown_entries(record: Sequence[Event], fold: bool) -> Entries:
    """Without the frames that `compile` lends to a module, where they only pass the call on."""
    entries = compiled_entries(record)
    own = [each for each in entries if each[0].graph or not is_ours(each[0].location)]
    return own if fold and own else entries


def stubs_of(entries: Entries) -> dict[str, tuple[BreakStubRecord, list[FrameCompiled]]]:
    """A box for each stub, which the entries that stop at it share."""
    stubs: dict[object, tuple[BreakStubRecord, list[FrameCompiled]]] = {}
    for frame, _ in entries:
        if stub := frame.stub:
            stubs.setdefault((stub.location, stub.name, frame.resumes), (stub, []))[1].append(frame)
    return {f"break{number}": each for number, each in enumerate(stubs.values())}


def draw_stub(
    canvas: Digraph, name: str, stub: BreakStubRecord, frames: list[FrameCompiled]
) -> None:
    rows: list[Row] = [bold(f"graph break at line {stub.location.line}")]
    for reason in dict.fromkeys(map(why_it_breaks, frames)):
        rows += map(literal, wrapped(reason, WIDTH + 8, 3))
    add_box(canvas, name, label(rows, padding=1), drawing.STOPPED, [stub.location])


def rows_of(texts: Sequence[str], width: int = WIDTH) -> list[str]:
    return [clipped(each, width) for each in abridged(texts, MOST_ROWS)]


def lines_of(frame: FrameCompiled, events: Sequence[Event]) -> list[Location]:
    """The lines of its own function that an entry covers, as far as the record tells."""
    lines = [x for node in traced_nodes(events) for x in parse_stack(node.stack_trace)[:1]]
    for traced in of_kind(events, SegmentTraced):
        lines += (step.location for step in traced.steps if step.depth == 0)
    lines += [frame.stub.location] if frame.stub else []
    lines += [frame.location] if frame.start else []
    return sorted({each for each in lines if each.source and not is_ours(each)})


def card(frame: FrameCompiled, events: Sequence[Event], runs: str, fold: bool) -> Iterator[Row]:
    """The source across the top, and under it the guards beside the graph."""
    where = "" if frame.start or is_ours(frame.location) else f"  {place(frame.location)}"
    name = bold(title(frame, with_place=False)) + note(where)
    yield name, runs
    yield from map(source, rows_of([*map(drawing.numbered, lines_of(frame, events))]))
    for recompile in of_kind(events, Recompiled):
        for failure in recompile.failures[:1]:
            yield from map(bold, wrapped(f"recompiled: {folding.shorten(str(failure))}", WIDTH))
    shown, _ = folding.fold(frame.guards)
    shown.sort(key=lambda each: (each.guards[0].kind is not GuardKind.TENSOR, len(each.path)))
    guards = [note(counted(len(frame.guards), "guard") + ", such as" * bool(shown))]
    guards += (code(clipped(each.brief, COLUMN), 10) for each in (shown[:3] if fold else shown))
    graph = [note("no tensor ops")]
    for event in of_kind(events, GraphCaptured):
        ops = [node for node in event.graph_module.graph.nodes if node.op.startswith("call")]
        texts = [statement(node, node.name) for node in ops]
        if fold and len(ops) > MOST_ROWS:
            common = Counter(map(operation, ops)).most_common(MOST_ROWS - 1)
            texts = [*(f"{count} {TIMES} {name}" for name, count in common), "..."]
        graph = [note(f"{event.name}, {counted(len(ops), 'op')}")]
        graph += (code(each, 10) for each in rows_of(texts, COLUMN))
    yield drawing.columns(guards, graph)


class Frames:
    def __init__(self, record: Sequence[Event], fold: bool) -> None:
        self.entries, self.fold = shown_entries(record, fold), fold
        self.stubs = stubs_of(self.entries)
        self.cards = {frame.serial: f"entry{n}" for n, (frame, _) in enumerate(self.entries)}
        self.stub_boxes = {x.serial: box for box, (_, frames) in self.stubs.items() for x in frames}
        self.uncompiled: dict[str, tuple[str, Segment]] = {}
        self.functions: dict[str, dict[str, None]] = {}
        """For each function, the boxes that belong to it."""
        self.runs, self.raises = Counter[str](), Counter[str]()
        self.arrows: Counter[tuple[str, str, str]] = Counter()
        for call in calls_of(record):
            self.follow(call, None)

    def box_of(self, segment: Segment) -> str | None:
        if segment.entry:
            return self.cards.get(segment.entry.serial)
        new = f"uncompiled{len(self.uncompiled)}", segment
        return self.uncompiled.setdefault(segment.name, new)[0]

    def follow(self, call: Call, caller: str | None) -> None:
        last, way = caller, "calls"
        for segment, following in itertools.zip_longest(call.segments, call.segments[1:]):
            if box := self.box_of(segment):
                boxes = self.functions.setdefault(call.name, {})
                boxes[box] = None
                self.runs[box] += 1
                if last:
                    self.arrows[last, box, way] += 1
                last = box
                if segment.step and segment.entry:
                    last = self.stub_boxes[segment.entry.serial]
                    boxes[last] = None
                    self.arrows[box, last, ""] += 1
                    ways = {resume.name: each for each, resume in segment.step.exits}
                    way = ways.get(following.name, "") if following else ""
            for callee in segment.callees:
                self.follow(callee, last)
        if call.raised and call.segments and (box := self.box_of(call.segments[-1])):
            self.raises[box] += 1

    def tally(self, box: str) -> str:
        raised = f", raised {self.raises[box]}{TIMES}" * bool(self.raises[box])
        return literal(f"  ran {self.runs[box]}{TIMES}{raised}")

    def draw(self, diagram: Diagram) -> None:
        homes = {box: name for name, boxes in self.functions.items() for box in boxes}
        for number, name in enumerate(self.functions):
            with diagram.subgraph(name=f"cluster_function{number}") as lane:
                lane.attr(label="", margin="8", **drawing.PLAIN_PANEL)
                self.draw_boxes(lane, {box for box, home in homes.items() if home == name})
        for (tail, head, way), count in self.arrows.items():
            looks = drawing.HAND_OFF | ({"penwidth": "1", "weight": "0"} if way == "calls" else {})
            diagram.edge(tail, head, f" {way} {count}{TIMES}" if way else "", **looks)

    def draw_boxes(self, lane: Digraph, boxes: set[str]) -> None:
        for frame, events in self.entries:
            if (box := self.cards[frame.serial]) in boxes:
                table = label(card(frame, events, self.tally(box), self.fold), "left", padding=1)
                add_box(lane, box, table, drawing.COMPUTED, lines_of(frame, events))
        for box, segment in self.uncompiled.values():
            if box in boxes:
                rows: list[Row] = [(bold(segment.name), self.tally(box))]
                rows += map(note, wrapped(f"uncompiled: {segment.reason}", WIDTH, 3))
                add_box(lane, box, label(rows, "left"), drawing.OMITTED, [segment.location])
        for box, (stub, frames) in self.stubs.items():
            if box in boxes:
                draw_stub(lane, box, stub, frames)
                taken = {way for tail, _, way in self.arrows if tail == box}
                for way, resume in stub.exits:
                    if way not in taken:
                        at = resume.location
                        rows = [bold(resume.name), source(clipped(drawing.numbered(at), WIDTH))]
                        table = label([*rows, note("never reached, so never compiled")], "left")
                        add_box(lane, f"{box}_{way}", table, drawing.OMITTED, [at])
                        lane.edge(box, f"{box}_{way}", f" {way} 0{TIMES}", **drawing.NOT_TAKEN)


def draw_frames(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("frames", "TB")
    diagram.graph_attr.update(ranksep="0.12", nodesep="0.3")
    Frames(record, fold).draw(diagram)
    return diagram.finish(MEANINGS)
