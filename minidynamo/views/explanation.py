"""`explain`: compile a call afresh, and tell what happened (Dynamo: `torch._dynamo.explain`)."""

import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from torch.fx import GraphModule

from minidynamo import events
from minidynamo.api import check_callable, check_options
from minidynamo.backends import Backend
from minidynamo.compiled import wrap
from minidynamo.driver import Compiler
from minidynamo.events import Event
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import GraphLowered, GraphPartitioned, SavedTensor
from minidynamo.events.tracing import (
    FrameCompiled,
    GraphBreak,
    GraphCaptured,
    GuardRecord,
    Recompiled,
    SizeFixed,
)
from minidynamo.views import text
from minidynamo.views.drawing import Diagram
from minidynamo.views.entries import Kind, compiled_entries, counted, entries_of, of_kind
from minidynamo.views.graph_diagram import draw_graphs
from minidynamo.views.guard_diagram import draw_guards
from minidynamo.views.listings import listing

View = TypeVar("View")
Stage = Callable[[FrameCompiled, Sequence[Event]], Iterable[str]]
"""The text that one cache entry, and the events that led to it, add to a stage."""


def lowered(*levels: str) -> Stage:
    return lambda frame, record: (
        listing(f"{frame.graph}_{event.level}", event.graph_module)
        for event in of_kind(record, GraphLowered)
        if event.level in levels
    )


STAGES: dict[str, Stage] = {
    "graph": lambda _, record: (
        listing(event.name, event.graph_module) for event in of_kind(record, GraphCaptured)
    ),
    "guards": lambda frame, _: [text.all_guards(frame)],
    "rewritten": lambda frame, _: [frame.rewritten_source.rstrip()],
    "aten": lowered("aten", "forward", "backward"),
    "joint": lowered("joint"),
    "forward": lowered("forward"),
    "backward": lowered("backward"),
    "saved": lambda _, record: text.describe_all(record, GraphPartitioned),
    "primitives": lambda _, record: text.primitives(record),
    "kernels": lambda _, record: (each.source for each in of_kind(record, WrapperGenerated)),
}
DIAGRAMS = {"graph": draw_graphs, "guards": draw_guards}


def choose(views: Mapping[str, View], stage: str) -> View:
    if not isinstance(stage, str) or stage not in views:
        raise ValueError(f"unknown stage {stage!r}; the stages are {', '.join(map(repr, views))}")
    return views[stage]


class Explanation:
    """What compiling a call did. Print it, or ask for one stage with `text` or `diagram`."""

    def __init__(self, compiled: Callable[..., Any], record: list[Event], result: Any) -> None:
        self._compiled = compiled
        self.events = record
        self.result = result
        """What the last call returned."""

    def again(self, /, *args: Any, **kwargs: Any) -> "Explanation":
        """Call once more with the same cache, and add that to this explanation, which is returned.

        This shows the other side of a branch, or a recompile.
        """
        with events.recording() as record:
            try:
                self.result = self._compiled(*args, **kwargs)
            finally:
                self.events += record
        return self

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return of_kind(self.events, kind)

    @property
    def graphs(self) -> list[GraphModule]:
        return [event.graph_module for event in self.of_kind(GraphCaptured)]

    @property
    def break_reasons(self) -> list[GraphBreak]:
        return self.of_kind(GraphBreak)

    @property
    def guards(self) -> list[GuardRecord]:
        return [guard for frame in self.of_kind(FrameCompiled) for guard in frame.guards]

    @property
    def recompiles(self) -> list[Recompiled]:
        return self.of_kind(Recompiled)

    @property
    def fixed_sizes(self) -> list[SizeFixed]:
        return list(dict.fromkeys(self.of_kind(SizeFixed)))

    @property
    def kernels(self) -> list[KernelGenerated]:
        return self.of_kind(KernelGenerated)

    @property
    def saved_tensors(self) -> list[SavedTensor]:
        return [each for event in self.of_kind(GraphPartitioned) for each in event.saved]

    @property
    def saved_bytes(self) -> int:
        """The memory that is kept for the backward pass, beyond the inputs."""
        return sum(event.saved_bytes for event in self.of_kind(GraphPartitioned))

    @property
    def graph_count(self) -> int:
        return len(self.graphs)

    @property
    def graph_break_count(self) -> int:
        return len(self.break_reasons)

    @property
    def op_count(self) -> int:
        return sum(event.op_count for event in self.of_kind(GraphCaptured))

    @property
    def summary(self) -> str:
        counts = {
            "graph": self.graph_count,
            "graph break": self.graph_break_count,
            "op": self.op_count,
            "guard": len(self.guards),
            "recompile": len(self.recompiles),
            "kernel": len(self.kernels),
        }
        return ", ".join(counted(number, noun) for noun, number in counts.items())

    def text(self, stage: str) -> str:
        """One stage of the pipeline in full. `STAGES` has their names."""
        view = choose(STAGES, stage)
        parts = [part for entry in compiled_entries(self.events) for part in view(*entry)]
        return "\n\n".join(parts) or f"# Nothing reached the stage {stage!r}."

    def diagram(self, stage: str) -> Diagram:
        """A `graphviz.Digraph`. It shows in Jupyter, and `.save("name.svg")` writes a picture."""
        return choose(DIAGRAMS, stage)(self.events)

    @property
    def steps(self) -> Any:
        """The state of the tracer at each instruction."""
        return importlib.import_module("minidynamo.views.steps").steps_of(self.events)

    def save(self, path: str | os.PathLike[str]) -> Any:
        """Write the report: one HTML page that needs no network."""
        return importlib.import_module("minidynamo.views.report").save(self, path)

    def diff(self, other: "Explanation") -> Any:
        """The nodes, kernels and bytes moved that differ in `other`."""
        return importlib.import_module("minidynamo.views.diff").diff(self, other)

    def __str__(self) -> str:
        stories = filter(None, map(text.describe_entry, entries_of(self.events)))
        return "\n\n".join([self.summary, *stories])

    def __repr__(self) -> str:
        return f"<Explanation: {self.summary}>"


def explain(
    fn: Any,
    *,
    backend: str | Backend = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    **unknown: Any,
) -> Callable[..., Explanation]:
    """`explain(fn)(*args)` compiles and runs that call in a cache of its own, and explains it."""
    function = check_options(backend, fullgraph, dynamic, unknown)
    check_callable("explain", fn)

    def run(*args: Any, **kwargs: Any) -> Explanation:
        compiled = wrap(fn, Compiler(lambda: function, fullgraph, dynamic), explain)
        return Explanation(compiled, [], None).again(*args, **kwargs)

    return run
