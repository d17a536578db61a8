"""The steps of tracing, packed small: a model has tens of thousands, and they repeat themselves."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from minidynamo.events.tracing import FrameCompiled
from minidynamo.guards.names import with_short_paths
from minidynamo.plugins import load
from minidynamo.tracer.frame import HANDLERS
from minidynamo.views import folding
from minidynamo.views.report.modules import Modules
from minidynamo.views.report.sources import Sources, Table
from minidynamo.views.report.stages import Row, row
from minidynamo.views.step_recording import Listing, SegmentTraced, TracedInstruction
from minidynamo.views.steps import Steps, Traces, node_in_words


def stepper_of(traces: Traces, sources: Sources, modules: Modules) -> dict[str, Any]:
    """A step is six numbers, without those at its end that the step before has too."""
    listings, words, groups, stacks = Table(), Table(), Table(), Table()
    segments, short = [], functools.cache(with_short_paths)

    @functools.cache
    def group(values: tuple[Any, ...]) -> int:
        """Of the texts on a stack, or of the pairs of a name and a text in the locals."""
        texts = (x if isinstance(x, tuple) else ("", x) for x in values)
        return groups[tuple(words[name, short(text)] for name, text in texts)]

    def packed(steps: Iterable[TracedInstruction]) -> Iterator[list[int]]:
        before: list[int] = []
        for step in steps:
            now = [step.at, group(step.stack), group(step.locals)]
            now += listings[step.listing], step.depth, stacks[step.modules]
            yield now[: next((end for end in range(6) if now[end:] == before[end:]), 6)]
            before = now

    for entry, steps in traces:
        frame, made_by = entry.frame, {node: x.number for x in steps for node in x.nodes}
        for segment in entry.of_kind(SegmentTraced)[-1:]:
            segments.append(
                {
                    "entry": entry.number,
                    "first": steps[0].number if steps else None,
                    "steps": [*packed([*segment.steps, segment.end])],
                    "isBroken": segment.stop is not None,
                    "reason": frame.graph_break and frame.graph_break.reason,
                    "resumes": frame.resumes,
                    # A row without a step was added after the last instruction.
                    "nodes": [
                        row(node_in_words(x)) | {"step": made_by.get(x)} for x in entry.nodes
                    ],
                    "guards": guard_rows(frame, steps),
                }
            )
    load(HANDLERS.name)
    return {
        "segments": segments,
        "listings": [listing_as_data(each, sources) for each in listings],
        "words": list(words),
        "groups": list(groups),
        "modules": [*map(modules.among, stacks)],
        "effects": {name: inspect.getdoc(handler) for name, handler in HANDLERS.items()},
    }


def listing_as_data(listing: Listing, sources: Sources) -> dict[str, Any]:
    if not listing.is_library:
        sources.link([listing.location])
    return {
        "name": listing.qualified_name,
        "line": sources.line(listing.location),
        "isLibrary": listing.is_library,
        "instructions": [(str(each), sources.line(each.location)) for each in listing.instructions],
    }


def guard_rows(frame: FrameCompiled, steps: Steps) -> list[Row]:
    main = {
        guard.expression: each.text if len(each.guards) == 1 else folding.shorten(guard.expression)
        for each in folding.fold(frame.guards)[0]
        for guard in each.guards
    }
    made_by = {guard: step.number for step in steps for guard in step.guards}
    expressions = dict.fromkeys([*made_by, *(guard.expression for guard in frame.guards)])
    return [
        row(main.get(each) or with_short_paths(each), kind="" if each in main else "faint")
        | {"step": made_by.get(each)}
        for each in expressions
    ]
