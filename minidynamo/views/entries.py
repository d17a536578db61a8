"""Sort the flat record of events by cache entry."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from torch.fx import Node

from minidynamo.cache import skip_rules
from minidynamo.events import Event
from minidynamo.events.lowering import RanEagerly
from minidynamo.events.tracing import Fallback, FrameCompiled, FrameSkipped, GraphCaptured, Location

Kind = TypeVar("Kind", bound=Event)


def of_kind(events: Iterable[Event], kind: type[Kind]) -> list[Kind]:
    return [event for event in events if isinstance(event, kind)]


@dataclass(frozen=True)
class Entry:
    """What came of one cache miss, and the events that led up to it."""

    outcome: FrameCompiled | FrameSkipped | Fallback | RanEagerly | None
    """None for the rest of the record, such as a trace that ended in an exception."""
    events: tuple[Event, ...]


def entries_of(record: Iterable[Event]) -> list[Entry]:
    """One frame is compiled at a time, and the event that tells the outcome comes last."""
    entries, pending = [], list[Event]()
    for event in record:
        if isinstance(event, FrameCompiled | FrameSkipped | Fallback | RanEagerly):
            entries.append(Entry(event, tuple(pending)))
            pending.clear()
        else:
            pending.append(event)
    return [*entries, Entry(None, tuple(pending))]


def compiled_entries(record: Iterable[Event]) -> list[tuple[FrameCompiled, tuple[Event, ...]]]:
    pairs = ((entry.outcome, entry.events) for entry in entries_of(record))
    return [(frame, events) for frame, events in pairs if isinstance(frame, FrameCompiled)]


def traced_nodes(events: Iterable[Event]) -> list[Node]:
    """Of the graph among the events of one entry."""
    graphs = of_kind(events, GraphCaptured)
    return list(graphs[-1].graph_module.graph.nodes) if graphs else []


def is_ours(location: Location) -> bool:
    """A module or a builtin has no frame of its own, so `compile` lends it one."""
    return location.filename.startswith(skip_rules.MINIDYNAMO)


def file_name(path: str) -> str:
    """A notebook names the file of each cell by a hash, which tells a reader nothing."""
    return "cell" if re.search(r"ipykernel_\d+[/\\]\d+\.py$", path) else os.path.basename(path)


def place(location: Location) -> str:
    if is_ours(location):
        return "the call itself"
    return f"{file_name(location.filename)}:{location.line}"


def name_of(frame: FrameCompiled) -> str:
    if not is_ours(frame.location):
        return frame.name
    classes = (guard.expression.partition("type(self) is ")[2] for guard in frame.guards)
    what = next(filter(None, classes), "the compiled object")
    return "after the call" if frame.start else f"call of {what}"


def title(frame: FrameCompiled, with_place: bool = True) -> str:
    where = f" ({place(frame.location)})" * (with_place and not is_ours(frame.location))
    return name_of(frame) + where + f", entry {frame.entry}" * bool(frame.entry)


def why_it_breaks(frame: FrameCompiled) -> str:
    """The reason, and where it lies if the break had to move up from there."""
    if not (cause := frame.graph_break) or not frame.stub:
        return ""
    at, stub = cause.stack[-1], frame.stub.location
    where = f"at line {at.line}" if at.function == stub.function else f"in {at.function}"
    return cause.reason if at == stub else f"{where}: {cause.reason}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"
