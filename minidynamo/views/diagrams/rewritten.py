"""Draw the code that runs in place of a function: rewritten frames, stubs and resume functions."""

import functools
from collections.abc import Iterator, Sequence

from minidynamo.events.tracing import FrameCompiled
from minidynamo.views import drawing
from minidynamo.views.diagrams.frames import shown_entries, stubs_of
from minidynamo.views.drawing import Diagram, Row, abridged, bold, clipped, code, note
from minidynamo.views.entries import Record, counted, title
from minidynamo.views.records import BytecodeLine, ResumeRecord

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
    return [note(f"{length} instructions restore locals and stack")] if length else [], length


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
        yield drawing.source(clipped(line.replace("    ", "  "), WIDTH + 4))
        if not (fold and is_handler):
            own = [each for each in frame.rewritten_bytecode if each.line == first + number]
            yield from instructions(own)


def resume_rows(resume: ResumeRecord, fold: bool) -> Iterator[Row]:
    """The prologue ends with a jump into the copy of the original code."""
    prologue, start = after_prologue(resume.bytecode, fold)
    yield from (bold(resume.name), *prologue)
    yield from instructions(resume.bytecode[start : start + 1] if fold else resume.bytecode)
    if fold:
        yield note(f"a copy of the original's {len(resume.bytecode) - start - 1} instructions")


def draw_rewritten(record: Record, fold: bool) -> Diagram:
    diagram, entries = Diagram.blank("rewritten", "LR", ranksep="0.3"), shown_entries(record, fold)
    box = functools.partial(diagram.box, align="left", padding=0)
    for entry in reversed(entries):
        box(entry.name, frame_rows(entry.frame, fold), drawing.COMPUTED, [entry.frame.location])
    for name, (stub, tails) in stubs_of(entries).items():
        prologue, start = after_prologue(stub.bytecode, fold)
        rows = [bold(stub.name), *prologue, *instructions(stub.bytecode[start:])]
        box(name, rows, drawing.STOPPED, [stub.location])
        for tail in tails:
            diagram.edge(tail.name, name, **drawing.HAND_OFF)
        for way, resume in stub.exits:
            heads = [entry for entry in entries if entry.frame.cache == resume.name]
            for head in heads:
                diagram.edge(name, head.name, way if stub.exits[1:] else "", **drawing.HAND_OFF)
            if not heads:
                box(f"{name}_{way}", resume_rows(resume, fold), drawing.OMITTED, [resume.location])
                diagram.edge(name, f"{name}_{way}", way, **drawing.NOT_TAKEN)
    return diagram.finish(MEANINGS, abreast=1000)
