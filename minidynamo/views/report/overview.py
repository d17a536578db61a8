"""The report's first tab: where graphs broke, what was recompiled, what ran and what took time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from minidynamo.events import Event
from minidynamo.events.calls import CallEnded, CallStarted, SegmentAbandoned, SegmentRan, StepRan
from minidynamo.events.lowering import GraphNotLowered, RanEagerly
from minidynamo.events.timing import PhaseTimed
from minidynamo.events.tracing import (
    Fallback,
    FrameCompiled,
    FrameSkipped,
    GraphBreak,
    Recompiled,
    SizeFixed,
)
from minidynamo.views import folding, text
from minidynamo.views.entries import is_ours, of_kind, title
from minidynamo.views.report.sources import Sources

NOTICES = (Fallback, FrameSkipped, GraphNotLowered, RanEagerly, SizeFixed)


def overview_of(events: Sequence[Event], sources: Sources) -> dict[str, Any]:
    phases: dict[str, float] = defaultdict(float)
    for event in of_kind(events, PhaseTimed):
        phases[event.phase] += event.seconds
    frames = of_kind(events, FrameCompiled)
    return {
        "name": next((title(frame) for frame in frames), "nothing compiled"),
        "breaks": [
            {"reason": each.reason, "remedy": each.remedy, "lines": sources.link(each.stack)}
            for each in dict.fromkeys(of_kind(events, GraphBreak))
        ],
        "recompiles": [recompile_as_data(each, sources) for each in of_kind(events, Recompiled)],
        "notices": list(dict.fromkeys(text.describe_all(events, *NOTICES))),
        "calls": [],
        "phases": phases,
    }


def recompile_as_data(event: Recompiled, sources: Sources) -> dict[str, Any]:
    failures = [
        {
            "subject": folding.shorten(each.subject),
            "old": each.old,
            "new": each.new,
            "guard": each.guard.expression,
            "lines": sources.link([each.guard.location]),
        }
        for each in event.failures
    ]
    return {"frame": event.frame, "entry": event.nearest_entry, "failures": failures}
