"""Draw the code that runs in place of a function: rewritten frames, steps and resume functions."""

import itertools
from collections.abc import Iterator, Sequence

from minidynamo.events import Event
from minidynamo.events.tracing import BytecodeLine, FrameCompiled, ResumeRecord
from minidynamo.views import drawing
from minidynamo.views.diagrams.frames import shown_entries, steps_of
from minidynamo.views.drawing import Diagram, Row, add_box, bold, clipped, code, label, note, source
from minidynamo.views.entries import counted, title

WIDTH = 38
MOST_ALIKE = 4
MOST_LINES = 12
MEANINGS = {
    drawing.COMPUTED: "rewritten frame",
    drawing.SOURCE: "its generated source",
    drawing.STOPPED: "step: the instruction at a break",
    drawing.OMITTED: "resume function: runs if nothing compiled does",
}


def instructions(bytecode: Sequence[BytecodeLine], fold: bool) -> Iterator[Row]:
    """Loading the hundred weights of a model takes two rows."""
    for name, group in itertools.groupby(bytecode, lambda each: each.name):
        alike = [*group]
        shown = alike[:1] if fold and len(alike) > MOST_ALIKE else alike
        for each in shown:
            yield code(clipped(f"{each.offset:>3} {each.name} {each.argument}".rstrip(), WIDTH), 10)
        if shown != alike:
            yield note(f"        {len(alike) - 1} more {name}")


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
            yield from instructions(own, fold)


def resume_rows(resume: ResumeRecord, fold: bool) -> Iterator[Row]:
    """The prologue ends with a jump into the copy of the original code."""
    yield bold(resume.name)
    jumps = (number for number, each in enumerate(resume.bytecode) if each.target is not None)
    end = next(jumps, 0) + 1 if fold else len(resume.bytecode)
    yield from instructions(resume.bytecode[:end], fold)
    if rest := resume.bytecode[end:]:
        yield note(f"then the original's {counted(len(rest), 'instruction')}")


def draw_rewritten(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("rewritten", "LR")
    diagram.graph_attr["ranksep"] = "0.15"
    entries = shown_entries(record)
    boxes = {frame.serial: f"entry{number}" for number, (frame, _) in enumerate(entries)}
    for frame, _ in entries:
        table = label(frame_rows(frame, fold), "left", padding=0)
        add_box(diagram, boxes[frame.serial], table, drawing.COMPUTED, [frame.location])
    for name, (step, frames) in steps_of(entries).items():
        table = label([bold(step.name), *instructions(step.bytecode, fold)], "left", padding=0)
        add_box(diagram, name, table, drawing.STOPPED, [step.location])
        for frame in frames:
            diagram.edge(boxes[frame.serial], name, **drawing.HAND_OFF)
        for way, resume in step.exits:
            heads = [boxes[frame.serial] for frame, _ in entries if frame.site == resume.name]
            for head in heads:
                diagram.edge(name, head, way, **drawing.HAND_OFF)
            if not heads:
                table = label(resume_rows(resume, fold), "left", padding=0)
                add_box(diagram, f"{name}_{way}", table, drawing.OMITTED, [resume.location])
                diagram.edge(name, f"{name}_{way}", way, **drawing.NOT_TAKEN)
    diagram.tile(1)
    return diagram.finish(MEANINGS)
