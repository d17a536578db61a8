"""The steps of tracing, packed small: a model has tens of thousands, and they repeat themselves."""

import inspect
from collections.abc import Iterable
from typing import Any

from minidynamo.events.tracing import FrameCompiled
from minidynamo.plugins import load
from minidynamo.tracer.frame import HANDLERS
from minidynamo.views import folding
from minidynamo.views.entries import title
from minidynamo.views.report.sources import Sources, Table
from minidynamo.views.report.stages import Row, row
from minidynamo.views.step_recording import Listing, SegmentTraced
from minidynamo.views.steps import Steps, Traces, node_in_words


def stepper_of(traces: Traces, sources: Sources) -> dict[str, Any]:
    """A step is five numbers: its listing, index there, depth, stack and locals."""
    listings, words, groups = Table(), Table(), Table()
    segments = []

    def group(values: Iterable[Any]) -> int:
        return groups[tuple(words[each] for each in values)]

    for entry, steps in traces:
        frame, made_by = entry.frame, steps.makers()
        for segment in entry.of_kind(SegmentTraced)[-1:]:
            packed = [
                (listings[x.listing], x.at, x.depth, group(x.stack), group(x.locals))
                for x in segment.steps
            ]
            segments.append(
                {
                    "title": title(frame),
                    "first": steps[0].number if steps else None,
                    "steps": packed,
                    "listing": listings[segment.listing],
                    "stop": segment.stop,
                    "reason": frame.graph_break and frame.graph_break.reason,
                    "resumes": frame.resumes,
                    # A row without a step was added after the last instruction.
                    "nodes": [row(node_in_words(x), step=made_by.get(x)) for x in entry.nodes],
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
    return {
        "name": listing.qualified_name,
        "line": sources.line(listing.location),
        "isLibrary": listing.is_library,
        "instructions": [(*each[:2], sources.line(each.location)) for each in listing.instructions],
    }


def guard_rows(frame: FrameCompiled, steps: Steps) -> list[Row]:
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
