"""The report's first tab: where graphs broke, what was recompiled, what ran and what took time."""

from collections.abc import Iterator, Sequence
from typing import Any

from minidynamo.events import Event
from minidynamo.events.lowering import GraphNotLowered, RanEagerly
from minidynamo.events.tracing import (
    Fallback,
    FrameCompiled,
    FrameSkipped,
    GraphBreak,
    Location,
    Recompiled,
    SizeFixed,
)
from minidynamo.views import folding, text
from minidynamo.views.calls import MOST_FAILURES_TOLD, Call, calls_of, in_runs
from minidynamo.views.entries import of_kind, place, title
from minidynamo.views.report.sources import Sources

NOTICES = (Fallback, FrameSkipped, GraphNotLowered, RanEagerly, SizeFixed)


def overview_of(events: Sequence[Event], sources: Sources) -> dict[str, Any]:
    frames = of_kind(events, FrameCompiled)
    return {
        "name": next((title(frame) for frame in frames), "nothing compiled"),
        "breaks": [
            {"reason": each.reason, "remedy": each.remedy, "lines": sources.link(each.stack)}
            for each in dict.fromkeys(of_kind(events, GraphBreak))
        ],
        "recompiles": [recompile_as_data(each, sources) for each in of_kind(events, Recompiled)],
        "notices": list(dict.fromkeys(text.describe_all(events, *NOTICES))),
        "calls": list(calls_as_data(calls_of(events), sources)),
        "phases": text.seconds_by_phase(events),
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


def calls_as_data(calls: list[Call], sources: Sources) -> Iterator[dict[str, Any]]:
    for which, call in in_runs(calls):
        yield {"title": f"{which}: {call.title}", "events": list(story_of(call, sources))}


def story_of(call: Call, sources: Sources, depth: int = 0) -> Iterator[dict[str, Any]]:
    def told(badge: str, name: str, detail: str, location: Location) -> dict[str, Any]:
        words = {"badge": badge, "name": name, "detail": detail}
        return words | {"depth": depth, "lines": sources.link([location])}

    for segment in call.segments:
        for attempt in segment.tried:
            if failures := attempt.failures:
                why = [folding.shorten(str(each)) for each in failures[:MOST_FAILURES_TOLD]]
                detail = "; ".join(why + ["..."] * (len(failures) > len(why)))
                yield told("missed", f"entry {attempt.entry}", detail, failures[0].guard.location)
        badge = "uncompiled" if not segment.is_compiled else "hit" if segment.is_hit else "compiled"
        detail = segment.outcome.removeprefix(f"{badge} ").removeprefix("ran uncompiled: ")
        yield told(badge, segment.title, detail, segment.location)
        if stub := segment.step:
            yield told("break", place(stub.location), stub.location.source, stub.location)
        for callee in segment.callees:
            yield from story_of(callee, sources, depth + 1)
    if call.raised:
        yield told("raised", call.raised, "", call.location)
