"""The bytes that graphs save for the backward pass, with what that count leaves out."""

from collections import Counter
from collections.abc import Iterator

from minidynamo.events.lowering import GraphNotLowered, GraphPartitioned, RanEagerly
from minidynamo.events.tracing import GraphBreak
from minidynamo.views.calls import calls_of
from minidynamo.views.entries import Record, few, place
from minidynamo.views.text import fill


class SavedBytes(int):
    """An int. Unless it covers all that the calls keep, it says so when it is printed."""

    left_out: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"{int(self)} ({self.coverage})" if self.left_out else repr(int(self))

    @property
    def coverage(self) -> str:
        others = "; ".join(few([*self.left_out], 3))
        return f"compiled graphs only, and not {others}" if others else "the whole call"


def saved_bytes(record: Record) -> SavedBytes:
    count = SavedBytes(sum(event.saved_bytes for event in record.of_kind(GraphPartitioned)))
    count.left_out = tuple(dict.fromkeys(_left_out(record)))
    return count


def in_all(record: Record) -> Iterator[str]:
    """A last word on what is saved, if the graphs do not tell all of it."""
    if record.of_kind(GraphPartitioned) and (count := saved_bytes(record)).left_out:
        yield fill(f"Saved for the backward pass, in all: {count:,} bytes ({count.coverage})")


def _left_out(record: Record) -> Iterator[str]:
    for event in record.events:
        if isinstance(event, GraphBreak):
            yield f"what runs in or crosses the graph break at {place(event.stack[-1])}"
        elif isinstance(event, GraphNotLowered | RanEagerly):
            yield f"a graph that ran in eager because {event.reason}"
    for call in calls_of(record.events):
        segments = [segment for each in call.walk() for segment in each.segments]
        yield from (f"{x.title}, which ran uncompiled" for x in segments if not x.is_compiled)
        runs = Counter(x.entry.graph for x in segments if x.entry and x.entry.graph)
        yield from (f"{name} after the first of its {n} runs" for name, n in runs.items() if n > 1)
        if any(x.entry.is_earlier and x.entry.graph for x in segments if x.entry):
            yield "graphs that were compiled before the watching began"
