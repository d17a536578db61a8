"""The stepper's timeline: a moment for each step of tracing, and for the end of each entry."""

import functools
import inspect
from collections.abc import Iterator

from minidynamo.guards.names import with_short_paths
from minidynamo.plugins import load
from minidynamo.tracer.frame import HANDLERS
from minidynamo.views.entries import Entry
from minidynamo.views.report.links import Data, Table, paths_in
from minidynamo.views.step_recording import SegmentTraced, TracedInstruction
from minidynamo.views.steps import Steps


def timeline_of(traces: list[tuple[Entry, Steps]], listings: Table, words: Table) -> Iterator[Data]:
    """A model has tens of thousands of steps, so each text is spelled once, in `words`."""

    @functools.cache
    def numbered(texts: tuple[str, ...]) -> list[int]:
        return [words[with_short_paths(text)] for text in texts]

    def moment(entry: Entry, name: str, step: TracedInstruction) -> Data:
        place = {"listing": listings[step.listing], "at": step.at, "depth": step.depth}
        values = {"stack": numbered(step.stack), "locals": [*map(numbered, step.slots)]}
        scope = {"entry": entry.number, "modules": paths_in(step.modules)}
        return {"name": name} | place | values | scope

    for entry, steps in traces:
        yield from (moment(entry, str(step.number), step) for step in steps)
        for segment in entry.of_kind(SegmentTraced)[-1:]:
            end = {"isEnd": True, "isBreak": segment.stop is not None}
            yield moment(entry, f"end-{entry.number}", segment.end) | end


def stack_effects() -> Data:
    load(HANDLERS.name)
    return {name: inspect.getdoc(handler) for name, handler in HANDLERS.items()}
