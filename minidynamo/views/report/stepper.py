"""The steps of tracing, packed small: a model has tens of thousands, and they repeat themselves."""

import inspect
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from minidynamo.events.tracing import FrameCompiled
from minidynamo.plugins import load
from minidynamo.tracer.frame import HANDLERS
from minidynamo.views import folding
from minidynamo.views.entries import Entry, of_kind, title, traced_nodes
from minidynamo.views.report.sources import Sources
from minidynamo.views.report.stages import Row, row
from minidynamo.views.step_recording import Listing, SegmentTraced
from minidynamo.views.steps import Steps, node_in_words


class Table(dict[Any, int]):
    """Numbers each distinct value. `list(table)` gives the values in that order."""

    def __missing__(self, value: Hashable) -> int:
        return self.setdefault(value, len(self))


def stepper_of(traces: Iterable[tuple[Entry, Steps]], sources: Sources) -> dict[str, Any]:
    """A step is five numbers: its listing, index there, depth, stack and locals."""
    listings, words, groups = Table(), Table(), Table()
    segments = []
    for entry, steps in traces:
        traced = of_kind(entry.events, SegmentTraced)
        if not traced or not isinstance(frame := entry.outcome, FrameCompiled):
            continue
        packed = []
        for step in steps:
            listing, at, depth, stack, slots, *_ = step.event
            values = [words[each] for each in stack], [words[each] for each in slots]
            packed.append([listings[listing], at, depth, *(groups[(*each,)] for each in values)])
        segment = traced[-1]
        segments.append(
            {
                "title": title(frame),
                "first": steps[0].number if steps else None,
                "steps": packed,
                "listing": listings[segment.listing],
                "stop": segment.stop,
                "reason": frame.graph_break and frame.graph_break.reason,
                "resumes": frame.resumes,
                "nodes": node_rows(entry, steps),
                "guards": guard_rows(frame, steps),
            }
        )
    load(HANDLERS.name)
    return {
        "segments": segments,
        "listings": [listing_as_data(each, sources) for each in listings],
        "words": list(words),
        "groups": list(groups),
        "effects": {name: inspect.getdoc(handler) for name, handler in HANDLERS.items()},
    }


def listing_as_data(listing: Listing, sources: Sources) -> dict[str, Any]:
    instructions = [
        [each.name, each.argument, sources.line(listing.location._replace(line=each.line))]
        for each in listing.instructions
    ]
    return {
        "name": listing.qualified_name,
        "line": sources.line(listing.location),
        "isLibrary": listing.is_library,
        "instructions": instructions,
    }


def node_rows(entry: Entry, steps: Steps) -> list[Row]:
    """A row without a step was added after the last instruction."""
    made_by = {node: step for step in steps for node in step.nodes}
    return [row(node_in_words(node), step=made_by.get(node)) for node in traced_nodes(entry.events)]


def guard_rows(frame: FrameCompiled, steps: Steps) -> Sequence[Row]:
    main = {
        guard.expression: each.text if len(each.guards) == 1 else folding.shorten(guard.expression)
        for each in folding.fold(frame.guards)[0]
        for guard in each.guards
    }
    made_by = {guard: step for step in steps for guard in step.guards}
    expressions = dict.fromkeys([*made_by, *(guard.expression for guard in frame.guards)])
    return [
        row(main.get(each, each), step=made_by.get(each), kind="" if each in main else "faint")
        for each in expressions
    ]
