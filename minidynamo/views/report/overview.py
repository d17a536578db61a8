"""The report's first tab: breaks, recompiles, training, what ran and what took time."""

from collections.abc import Iterable, Iterator
from typing import Any

from minidynamo.events import tracing
from minidynamo.events.lowering import GraphNotLowered, GraphPartitioned, RanEagerly, SavedTensor
from minidynamo.events.tracing import Location, Recompiled, parse_stack
from minidynamo.views import folding, text
from minidynamo.views.calls import Call, in_runs
from minidynamo.views.entries import Entry, counted, few, in_bytes, place, title
from minidynamo.views.explanation import Views
from minidynamo.views.report.links import Links

NOTICES = (tracing.Fallback, tracing.FrameSkipped, tracing.SizeFixed, GraphNotLowered, RanEagerly)
Element = tuple[str, tuple[Any, ...], dict[str, Any]]


def make(name: str, *children: str | Element, **properties: Any) -> Element:
    """An element for page.js to build. One with a `line` leads to that line of source."""
    return name, children, properties


def quoted(links: Links, stack: Iterable[Location]) -> list[Element]:
    return [make("quotation", line=line) for line in links.lines(stack)]


def first(most: int, elements: Iterable[Element]) -> list[Element]:
    """And the rest behind a button."""
    shown = [*elements]
    if rest := shown[most:]:
        shown[most:] = [make("details", make("summary.more", f"{len(rest):,} more"), *rest)]
    return shown


def overview_of(record: Views, links: Links) -> dict[str, list[Element]]:
    """The cards of each section of page.html."""
    breaks, calls = [], list[Element]()
    for each in dict.fromkeys(record.break_reasons):
        heading, remedy = make("h3", each.reason), make("p", make("b", "Remedy "), each.remedy)
        breaks.append(make("article.break", heading, *quoted(links, each.stack), remedy))
    for which, call in in_runs(record.calls):
        heading = make("summary", f"{which}: {call.title}")
        story = make("div.story", *first(20, story_of(call, links)))
        calls.append(make("article", make("details", heading, story, open=len(calls) < 6)))
    seconds = text.seconds_by_phase(record)
    return {
        "breaks": first(12, breaks),
        "recompiles": first(12, (recompile_card(each, links) for each in record.recompiles)),
        "training": [card for entry in record.entries() for card in training_cards(entry, links)],
        "notices": [*map(notice, dict.fromkeys(text.describe_all(record, *NOTICES)))],
        "phases": [make("article", make("table", *phase_rows(seconds)))] if seconds else [],
        "calls": first(12, calls),
    }


def notice(words: str) -> Element:
    return make("article", make("pre", words))


def recompile_card(event: Recompiled, links: Links) -> Element:
    failures = []
    for each in event.failures:
        values = " was ", make("del", each.old), " and is now ", make("ins", each.new)
        change = make("p", make("code", folding.shorten(each.subject)), *values)
        guard = make("p.guard", "Guard ", make("code", str(each.guard)))
        failures.append(make("div.failure", change, guard, *quoted(links, [each.guard.location])))
    heading = make("h3", make("code", event.frame), f" did not fit entry {event.nearest_entry}")
    return make("article.recompile", heading, *first(4, failures))


def training_cards(entry: Entry, links: Links) -> Iterator[Element]:
    def work(level: str) -> str:
        graphs = entry.graphs_at(level)
        ops = sum(x.op == "call_function" for graph in graphs for x in graph.nodes.values())
        return f"{counted(ops, 'op')} and {counted(sum(len(x.kernels) for x in graphs), 'kernel')}"

    def saved_row(tensor: SavedTensor) -> Element:
        name = make("p", make("code", f"{tensor.name}: {tensor.description}"))
        size = make("span.badge", in_bytes(tensor.bytes))
        return make("div.saved", name, size, *quoted(links, parse_stack(tensor.stack_trace))[-1:])

    for split in entry.of_kind(GraphPartitioned):
        saved = sorted((x for x in split.saved if not x.is_input), key=lambda x: -x.bytes)
        words = (
            f"The forward pass has {work('forward')}, and the backward pass {work('backward')}. "
            f"Between them are kept {counted(len(split.saved) - len(saved), 'input')}, which cost "
            f"nothing, and {counted(len(saved), 'tensor')} of {in_bytes(split.saved_bytes)} in all."
        )
        if split.recomputed:
            again, plain = ", ".join(few([*split.recomputed], 6)), split.bytes_without_recomputation
            words += f" That would be {in_bytes(plain)}, but these are computed again: {again}."
        heading = make("h3", make("code", f"{entry.frame.graph}"), f" of {title(entry.frame)}")
        yield make("article.training", heading, make("p", words), *first(4, map(saved_row, saved)))


def phase_rows(seconds: dict[str, float]) -> Iterator[Element]:
    def cells(name: str, time: float) -> tuple[Element, Element]:
        duration = f"{time:.2f} s" if time >= 1 else f"{1000 * time:.1f} ms"
        return make("th", name), make("td", duration)

    for name, time in sorted(seconds.items(), key=lambda pair: -pair[1]):
        bar = make("div.bar", style=f"width: {time / (max(seconds.values()) or 1):%}")
        yield make("tr", *cells(name, time), make("td", bar))
    remark = make("td.note", "Recording each instruction makes tracing slower than usual.")
    yield make("tr.total", *cells("in all", sum(seconds.values())), remark)


def story_of(call: Call, links: Links, depth: int = 0) -> Iterator[Element]:
    def told(badge: str, name: str, detail: str, location: Location) -> Element:
        lines = links.lines([location])
        label = make("button.name", name, line=lines[0]) if lines else make("code", name)
        parts = make(f"span.badge.{badge}", badge), label, make("span.note", detail)
        return make("p", *parts, style=f"--depth: {depth}")

    for segment in call.segments:
        for attempt in segment.tried:
            if failures := attempt.failures:
                detail = "; ".join(attempt.reasons)
                yield told("missed", f"entry {attempt.entry}", detail, failures[0].guard.location)
        badge = "uncompiled" if not segment.is_compiled else "hit" if segment.is_hit else "compiled"
        detail = segment.outcome.removeprefix(f"{badge} ").removeprefix("ran uncompiled: ")
        yield told(badge, segment.title, detail, segment.location)
        if stub := segment.step:
            yield told("break", place(stub.location), stub.location.source, stub.location)
        for callee in segment.callees:
            yield from story_of(callee, links, depth + 1)
    if call.raised:
        yield told("raised", call.raised, "", call.location)
