"""Draw the code that runs in place of a function: rewritten frames, stubs and resume functions."""

from collections.abc import Iterator, Sequence

from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled
from minidynamo.views import drawing
from minidynamo.views.diagrams.frames import shown_entries, stubs_of
from minidynamo.views.drawing import (
    Diagram,
    Row,
    abridged,
    add_box,
    bold,
    clipped,
    code,
    label,
    note,
    source,
)
from minidynamo.views.entries import counted, title
from minidynamo.views.records import BreakStubRecord, BytecodeLine, ResumeRecord

WIDTH = 38
MOST_ROWS = 11
"""Of bytecode, for one line of source or one stub."""
MOST_LINES = 8
MEANINGS = {
    drawing.COMPUTED: "rewritten frame",
    drawing.SOURCE: "its generated source",
    drawing.STOPPED: "stub: the instruction at a break",
    drawing.OMITTED: "resume function: runs if nothing compiled does",
}


def instructions(bytecode: Sequence[BytecodeLine]) -> Iterator[Row]:
    texts = [f"{each.offset:>3} {each.name} {each.argument}".rstrip() for each in bytecode]
    return (code(clipped(x, WIDTH), 10) for x in abridged(texts, MOST_ROWS))


def after_prologue(bytecode: Sequence[BytecodeLine], fold: bool) -> tuple[list[Row], int]:
    """Words for the prologue of `cpython/encode.py`, which ends by dropping its extra item."""
    ends = (
        n for n, x in enumerate(bytecode, 1) if (x.name, x.argument) == ("DELETE_FAST", ".extra")
    )
    length = next(ends, 0) if fold else 0
    return [note(f"{length} instructions restore locals and stack")] * bool(length), length


def stub_rows(stub: BreakStubRecord, fold: bool) -> list[Row]:
    prologue, start = after_prologue(stub.bytecode, fold)
    return [bold(stub.name), *prologue, *instructions(stub.bytecode[start:])]


def frame_rows(frame: FrameCompiled, fold: bool) -> Iterator[Row]:
    """Each line of the source over its instructions. Those of the error path fold away."""
    yield bold(title(frame, with_place=False))
    lines = frame.rewritten_source.splitlines()
    first = min((each.line for each in frame.rewritten_bytecode if each.line), default=1)
    is_handler = False
    for number, line in enumerate(lines):
        if fold and MOST_LINES <= number < len(lines) - 1:
            if number == MOST_LINES:
                yield note(f"... {counted(len(lines) - 1 - number, 'more line')}")
            continue
        is_handler = line.startswith("    except") or (is_handler and line.startswith("     "))
        yield source(clipped(line.replace("    ", "  "), WIDTH + 4))
        if not (fold and is_handler):
            own = [each for each in frame.rewritten_bytecode if each.line == first + number]
            yield from instructions(own)


def resume_rows(resume: ResumeRecord, fold: bool) -> Iterator[Row]:
    """The prologue ends with a jump into the copy of the original code."""
    yield bold(resume.name)
    prologue, start = after_prologue(resume.bytecode, fold)
    yield from prologue
    yield from instructions(resume.bytecode[start : start + 1] if fold else resume.bytecode)
    if fold:
        yield note(f"a copy of the original's {len(resume.bytecode) - start - 1} instructions")


def draw_rewritten(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("rewritten", "LR")
    diagram.graph_attr["ranksep"] = "0.3"
    entries = shown_entries(record, fold)
    boxes = {frame.serial: f"entry{number}" for number, (frame, _) in enumerate(entries)}
    for frame, _ in reversed(entries):
        table = label(frame_rows(frame, fold), "left", padding=0)
        add_box(diagram, boxes[frame.serial], table, drawing.COMPUTED, [frame.location])
    for name, (stub, frames) in stubs_of(entries).items():
        table = label(stub_rows(stub, fold), "left", padding=0)
        add_box(diagram, name, table, drawing.STOPPED, [stub.location])
        for frame in frames:
            diagram.edge(boxes[frame.serial], name, **drawing.HAND_OFF)
        for way, resume in stub.exits:
            heads = [boxes[frame.serial] for frame, _ in entries if frame.cache == resume.name]
            for head in heads:
                diagram.edge(name, head, way * (len(stub.exits) > 1), **drawing.HAND_OFF)
            if not heads:
                table = label(resume_rows(resume, fold), "left", padding=0)
                add_box(diagram, f"{name}_{way}", table, drawing.OMITTED, [resume.location])
                diagram.edge(name, f"{name}_{way}", way, **drawing.NOT_TAKEN)
    diagram.tile()
    return diagram.finish(MEANINGS)
