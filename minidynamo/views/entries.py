"""Sort the flat record of events by cache entry and by graph, and give those their names."""

import functools
import os
import re
from dataclasses import dataclass, field
from typing import TypeVar

from torch.fx import GraphModule, Node

from minidynamo.cache import skip_rules
from minidynamo.events import Event
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import GraphLowered, GraphPartitioned, RanEagerly
from minidynamo.events.tracing import Fallback, FrameCompiled, FrameSkipped, GraphCaptured, Location

Kind = TypeVar("Kind", bound=Event)
OUTCOMES = (FrameCompiled, FrameSkipped, Fallback, RanEagerly)
FOR_KERNELS = ("aten", "forward", "backward")
"""The levels that go to code generation."""


@dataclass(eq=False)
class Graph:
    """A graph as it was captured or lowered, with the code that was generated for it."""

    level: str
    """That of `GraphLowered`, or "torch" for a captured graph."""
    module: GraphModule
    kernels: list[KernelGenerated] = field(default_factory=list)
    wrappers: list[WrapperGenerated] = field(default_factory=list)
    split: GraphPartitioned | None = None
    """Of a joint graph."""

    @functools.cached_property
    def nodes(self) -> dict[str, Node]:
        return {node.name: node for node in self.module.graph.nodes}

    @property
    def kind(self) -> str:
        """Its level, after the name of the branch or loop that it is lowered from, if any."""
        return f"{self.module.meta.get('subgraph', '')} {self.level}".lstrip()

    def nodes_of(self, kernel: KernelGenerated) -> list[Node]:
        return [self.nodes[name] for name in kernel.nodes if name in self.nodes]


@dataclass(eq=False)
class Record:
    events: list[Event]

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [event for event in self.events if isinstance(event, kind)]

    def split(self) -> list["Record"]:
        """One frame is compiled at a time, and the event that tells the outcome comes last."""
        ends = [n for n, event in enumerate(self.events, 1) if isinstance(event, OUTCOMES)]
        return [Record(self.events[a:b]) for a, b in zip([0, *ends], [*ends, None], strict=True)]

    def entries(self) -> list["Entry"]:
        parts = ((part, frame) for part in self.split() for frame in part.of_kind(FrameCompiled))
        return [Entry(part.events, frame, number) for number, (part, frame) in enumerate(parts)]

    def graphs_at(self, *levels: str) -> list[Graph]:
        """Of these levels, or of all. A lowered graph is followed by its kernels and its wrapper.

        NumPy calls are not lowered: their kernels belong to the captured graph.
        """
        graphs, unfinished = list[Graph](), list[Graph]()
        for event in self.events:
            if isinstance(event, GraphCaptured):
                graphs.append(Graph("torch", event.graph_module))
                unfinished = graphs[-1:]
            elif isinstance(event, GraphLowered):
                graphs.append(Graph(event.level, event.graph_module))
                unfinished[1:] = graphs[-1:]
            elif isinstance(event, KernelGenerated) and unfinished:
                unfinished[-1].kernels.append(event)
            elif isinstance(event, WrapperGenerated) and unfinished:
                unfinished[-1].wrappers.append(event)
                del unfinished[1:]
        joints = (graph for graph in graphs if graph.level == "joint")
        for joint, split in zip(joints, self.of_kind(GraphPartitioned), strict=False):
            joint.split = split
        return [graph for graph in graphs if graph.level in levels or not levels]


@dataclass(eq=False)
class Entry(Record):
    """A compiled cache entry, and the events that led up to it."""

    frame: FrameCompiled
    number: int
    """Among those of the whole record."""

    @property
    def name(self) -> str:
        return f"entry{self.number}"

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Of the graph that it captured."""
        return [node for graph in self.graphs_at("torch")[-1:] for node in graph.nodes.values()]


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
    where = f" ({place(frame.location)})" if with_place and not is_ours(frame.location) else ""
    return name_of(frame) + where + (f", entry {frame.entry}" if frame.entry else "")


def why_it_breaks(frame: FrameCompiled) -> str:
    """The reason, and where it lies if the break had to move up from there."""
    if not (cause := frame.graph_break) or not frame.stub:
        return ""
    at, stub = cause.stack[-1], frame.stub.location
    where = f"at line {at.line}" if at.function == stub.function else f"in {at.function}"
    return cause.reason if at == stub else f"{where}: {cause.reason}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def few(texts: list[str], most: int) -> list[str]:
    return [*texts[:most], f"and {len(texts) - most:,} more"] if len(texts) > most else texts


def cut_short(text: str, width: int) -> str:
    """Not in the middle of a name, unless that would leave nothing."""
    if len(text) <= width:
        return text
    whole = re.sub(r"\w*$", "", text[: width - 3])[: width - 4].rstrip(" .")
    return f"{whole or text[: width - 4]} ..."


def in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"
