"""Draw what really ran: a card for each cache entry, joined by the hand-offs between them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from minidynamo.events.tracing import Location, Recompiled, parse_stack
from minidynamo.views import drawing, folding
from minidynamo.views.calls import Call, Segment, calls_of
from minidynamo.views.drawing import TIMES, Diagram, Row, bold, clipped, code, note, source, wrapped
from minidynamo.views.entries import Entry, Record, counted, is_ours, place, title, why_it_breaks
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


def shown_entries(record: Record, fold: bool) -> list[Entry]:
    """Without the frames that `compile` lends to a module, where they only pass the call on."""
    entries = record.entries()
    own = [each for each in entries if each.frame.graph or not is_ours(each.frame.location)]
    return own if fold and own else entries


def stubs_of(entries: list[Entry]) -> dict[str, tuple[BreakStubRecord, list[Entry]]]:
    """A box for each stub, which the entries that stop at it share."""
    stubs: dict[object, tuple[BreakStubRecord, list[Entry]]] = {}
    for entry in entries:
        if stub := entry.frame.stub:
            key = (stub.location, stub.name, entry.frame.resumes)
            stubs.setdefault(key, (stub, []))[1].append(entry)
    return {f"break{number}": each for number, each in enumerate(stubs.values())}


def draw_stub(canvas: Diagram, name: str, stub: BreakStubRecord, entries: list[Entry]) -> None:
    rows: list[Row] = [bold(f"graph break at line {stub.location.line}")]
    for reason in dict.fromkeys(why_it_breaks(each.frame) for each in entries):
        rows += map(drawing.literal, wrapped(reason, WIDTH + 8, 3))
    canvas.box(name, rows, drawing.STOPPED, [stub.location], padding=1)


def rows_of(texts: Sequence[str], width: int = WIDTH) -> list[str]:
    return [clipped(each, width) for each in drawing.abridged(texts, MOST_ROWS)]


def lines_of(entry: Entry) -> list[Location]:
    """The lines of its own function that an entry covers, as far as the record tells."""
    frame, lines = entry.frame, [x for n in entry.nodes for x in parse_stack(n.stack_trace)[:1]]
    for traced in entry.of_kind(SegmentTraced):
        lines += (step.location for step in traced.steps if step.depth == 0)
    lines += [frame.stub.location] if frame.stub else []
    lines += [frame.location] if frame.start else []
    return sorted({each for each in lines if each.source and not is_ours(each)})


def card(entry: Entry, runs: str, fold: bool) -> Iterator[Row]:
    """The source across the top, and under it the guards beside the graph."""
    frame = entry.frame
    where = "" if frame.start or is_ours(frame.location) else f"  {place(frame.location)}"
    yield bold(title(frame, with_place=False)) + note(where), runs
    yield from map(source, rows_of([*map(drawing.numbered, lines_of(entry))]))
    for recompile in entry.of_kind(Recompiled):
        for failure in recompile.failures[:1]:
            yield from map(bold, wrapped(f"recompiled: {folding.shorten(str(failure))}", WIDTH))
    shown, _ = folding.fold(frame.guards)
    shown.sort(key=lambda each: (each.guards[0].kind is not GuardKind.TENSOR, len(each.path)))
    guards = [note(counted(len(frame.guards), "guard") + (", such as" if shown else ""))]
    guards += (code(clipped(each.brief, COLUMN), 10) for each in (shown[:3] if fold else shown))
    ops = [node for node in entry.nodes if node.op.startswith("call")]
    texts = [statement(node, node.name) for node in ops]
    if fold and len(ops) > MOST_ROWS:
        common = Counter(map(operation, ops)).most_common(MOST_ROWS - 1)
        texts = [*(f"{count} {TIMES} {name}" for name, count in common), "..."]
    heading = f"{frame.graph}, {counted(len(ops), 'op')}" if frame.graph else "no tensor ops"
    yield drawing.columns(guards, [note(heading), *(code(x, 10) for x in rows_of(texts, COLUMN))])


class Frames:
    def __init__(self, record: Record, fold: bool) -> None:
        self.entries, self.fold = shown_entries(record, fold), fold
        self.stubs = stubs_of(self.entries)
        self.cards = {entry.frame.serial: entry.name for entry in self.entries}
        self.stub_boxes = {x.name: box for box, (_, users) in self.stubs.items() for x in users}
        self.uncompiled: dict[str, tuple[str, Segment]] = {}
        self.homes: dict[str, str] = {}
        """The function that each box belongs to."""
        self.runs, self.raises = Counter[str](), Counter[str]()
        self.arrows: Counter[tuple[str, str, str]] = Counter()
        for call in calls_of(record.events):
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
                self.homes[box] = call.name
                self.runs[box] += 1
                if last:
                    self.arrows[last, box, way] += 1
                last = box
                if segment.step:
                    last = self.stub_boxes[box]
                    self.homes[last] = call.name
                    self.arrows[box, last, ""] += 1
                    ways = {resume.name: each for each, resume in segment.step.exits}
                    way = ways.get(following.name, "") if following else ""
            for callee in segment.callees:
                self.follow(callee, last)
        if call.raised and call.segments and (box := self.box_of(call.segments[-1])):
            self.raises[box] += 1

    def tally(self, box: str) -> str:
        raised = f", raised {self.raises[box]}{TIMES}" if self.raises[box] else ""
        return drawing.literal(f"  ran {self.runs[box]}{TIMES}{raised}")

    def draw_boxes(self, lane: Diagram, function: str) -> None:
        boxes = {box for box, home in self.homes.items() if home == function}
        for entry in self.entries:
            if (box := entry.name) in boxes:
                rows = [*card(entry, self.tally(box), self.fold)]
                lane.box(box, rows, drawing.COMPUTED, lines_of(entry), align="left", padding=1)
        for box, segment in self.uncompiled.values():
            if box in boxes:
                rows = [(bold(segment.name), self.tally(box))]
                rows += map(note, wrapped(f"uncompiled: {segment.reason}", WIDTH, 3))
                lane.box(box, rows, drawing.OMITTED, [segment.location], align="left")
        for box, (stub, entries) in self.stubs.items():
            if box in boxes:
                draw_stub(lane, box, stub, entries)
                taken = {way for tail, _, way in self.arrows if tail == box}
                for way, resume in stub.exits:
                    if way not in taken:
                        at = resume.location
                        rows = [bold(resume.name), source(clipped(drawing.numbered(at), WIDTH))]
                        rows.append(note("never reached, so never compiled"))
                        lane.box(f"{box}_{way}", rows, drawing.OMITTED, [at], align="left")
                        lane.edge(box, f"{box}_{way}", f" {way} 0{TIMES}", **drawing.NOT_TAKEN)


def draw_frames(record: Record, fold: bool) -> Diagram:
    diagram, frames = Diagram.blank("frames", ranksep="0.12", nodesep="0.3"), Frames(record, fold)
    for number, function in enumerate(dict.fromkeys(frames.homes.values())):
        with diagram.subgraph(name=f"cluster_function{number}") as lane:
            lane.attr(label="", margin="8", **drawing.PLAIN_PANEL)
            frames.draw_boxes(lane, function)
    for (tail, head, way), count in frames.arrows.items():
        looks = drawing.HAND_OFF | ({"penwidth": "1", "weight": "0"} if way == "calls" else {})
        diagram.edge(tail, head, f" {way} {count}{TIMES}" if way else "", **looks)
    return diagram.finish(MEANINGS)
