"""`explain` compiles a call afresh, `watch` looks on, and both offer the views of their record.

Dynamo: `torch._dynamo.explain`.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch.fx import GraphModule

from minidynamo.api import check_callable, check_options
from minidynamo.compiled import wrap
from minidynamo.driver import Compiler
from minidynamo.events import Event, tracing
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import GraphPartitioned, SavedTensor
from minidynamo.events.tracing import FrameCompiled, GraphCaptured
from minidynamo.plugins import NAMES
from minidynamo.views import files, text
from minidynamo.views.calls import Call, calls_of, stories
from minidynamo.views.diagrams import DIAGRAMS
from minidynamo.views.diff import Diff, diff
from minidynamo.views.drawing import Diagram, is_folding
from minidynamo.views.entries import FOR_KERNELS, Record, counted
from minidynamo.views.focus import focus_on
from minidynamo.views.guard_records import GuardRecord
from minidynamo.views.listings import listing
from minidynamo.views.profiles import Profile, profile
from minidynamo.views.redaction import redacted
from minidynamo.views.saved_bytes import SavedBytes, in_all, saved_bytes
from minidynamo.views.step_recording import SegmentTraced
from minidynamo.views.steps import Steps, traces_of
from minidynamo.views.watching import recording_calls

View = TypeVar("View")
Stage = Callable[["Views"], Iterable[str]]


def each(kind: type[Event], words: Callable[[Any], str] = text.describe) -> Stage:
    return lambda views: map(words, views.of_kind(kind))


def lowered(*levels: str) -> Stage:
    return lambda views: (
        listing(f"{entry.frame.graph}_{graph.kind.replace(' ', '_')}", graph.module)
        for entry in views.entries()
        for graph in entry.graphs_at(*levels)
    )


STAGES: dict[str, Stage] = {
    "calls": lambda views: stories(views.calls),
    "trace": each(SegmentTraced),
    "graph": each(GraphCaptured, lambda event: listing(event.name, event.graph_module)),
    "guards": each(FrameCompiled, text.all_guards),
    "rewritten": each(FrameCompiled, lambda frame: frame.rewritten_source.rstrip()),
    "bytecode": each(FrameCompiled, text.bytecode),
    "aten": lowered(*FOR_KERNELS),
    "joint": lowered("joint"),
    "forward": lowered("forward"),
    "backward": lowered("backward"),
    "saved": lambda views: [*each(GraphPartitioned)(views), *in_all(views)],
    "primitives": text.primitives,
    "kernels": each(WrapperGenerated, lambda wrapper: wrapper.source),
    "timing": lambda views: [text.timing(views)],
}
NEED_COMPILING = ("bytecode", "aten", "joint", "fusion", "loops")
"""The diagrams whose events a cache entry does not keep."""
OF_FUNCTIONS = ("bytecode", "frames", "rewritten")
"""The diagrams that cannot be cut down to one module, since all layers share their code."""


def choose(views: Mapping[str, View], stage: str) -> View:
    if not isinstance(stage, str) or stage not in views:
        raise ValueError(f"unknown stage {stage!r}; the stages are {', '.join(map(repr, views))}")
    return views[stage]


class Views(Record):
    """The views of a record. Print it, or ask for one stage with `text` or `diagram`."""

    @property
    def calls(self) -> list[Call]:
        """What each call really ran."""
        return calls_of(self.events)

    @property
    def graphs(self) -> list[GraphModule]:
        return [event.graph_module for event in self.of_kind(GraphCaptured)]

    @property
    def break_reasons(self) -> list[tracing.GraphBreak]:
        return self.of_kind(tracing.GraphBreak)

    @property
    def guards(self) -> list[GuardRecord]:
        return [guard for frame in self.of_kind(FrameCompiled) for guard in frame.guards]

    @property
    def recompiles(self) -> list[tracing.Recompiled]:
        return self.of_kind(tracing.Recompiled)

    @property
    def fixed_sizes(self) -> list[tracing.SizeFixed]:
        return list(dict.fromkeys(self.of_kind(tracing.SizeFixed)))

    @property
    def kernels(self) -> list[KernelGenerated]:
        return self.of_kind(KernelGenerated)

    @property
    def saved_tensors(self) -> list[SavedTensor]:
        return [each for event in self.of_kind(GraphPartitioned) for each in event.saved]

    @property
    def saved_bytes(self) -> SavedBytes:
        """The memory that the graphs keep for the backward pass, beyond their inputs."""
        return saved_bytes(self)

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
        texts = choose(STAGES, stage)(self)
        return "\n\n".join(texts) or f"# Nothing reached the stage {stage!r}."

    def diagram(self, stage: str, *, fold: bool = True, module: str = "") -> Diagram:
        """A `graphviz.Digraph`. It shows in Jupyter, and `.save("name.svg")` writes a picture.

        Without `fold`, it has every op, guard and instruction, and no text is cut short. With
        the path of a `module`, such as "transformer.h[2].attn", it has only that.
        """
        draw, record = choose(DIAGRAMS, stage), list(self.events)  # A copy, since it may grow.
        if module != "":
            if stage in OF_FUNCTIONS:
                raise ValueError(f"the diagram {stage!r} shows functions, and takes no module")
            record.append(focus_on(self, module))
        context = contextvars.copy_context()
        context.run(is_folding.set, fold)
        diagram = context.run(draw, Record(record), fold)
        has_earlier = any(frame.is_earlier for frame in self.of_kind(FrameCompiled))
        if has_earlier and stage in NEED_COMPILING:
            remark = "Code that was compiled before the watching began is left out."
            diagram.node("earlier", remark, shape="plain")
        return diagram.with_twin(lambda: Views(redacted(record)).diagram(stage, fold=fold))

    @property
    def steps(self) -> Steps:
        """The state of the tracer at each instruction."""
        return Steps(step for _, steps in traces_of(self) for step in steps)

    def save(self, path: str | os.PathLike[str], *, reveal: bool = False) -> str:
        """Write the report: one HTML page that needs no network.

        Strings and numbers from outside the source, and paths, are hidden unless you `reveal` them.
        """
        from minidynamo.views import report  # It imports this module.

        files.write(Path(path), "html", report.page_of(report.data_of(self, reveal)).encode())
        return os.fspath(Path(path))

    def _repr_html_(self) -> str:
        """A notebook shows the report. Notebooks are passed on, so it hides as `save` does."""
        from minidynamo.views import report

        return report.inline(report.data_of(self))

    def diff(self, other: "Views") -> Diff:
        """The nodes, kernels and bytes moved that differ in `other`."""
        if not isinstance(other, Views):
            raise TypeError(f"diff() takes an Explanation, not {type(other).__name__}")
        return diff(self, other)

    def __str__(self) -> str:
        entries = filter(None, map(text.describe_entry, self.split()))
        return "\n\n".join([self.summary, *entries, *in_all(self)])

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.summary}>"


@dataclass(eq=False, repr=False)
class Explanation(Views):
    """What compiling a call did."""

    compiled: Callable[..., Any]
    result: Any = None
    """What the last call returned."""
    last_profile: Profile | None = None

    def again(self, /, *args: Any, **kwargs: Any) -> "Explanation":
        """Call once more with the same cache, and add that to this explanation, which is returned.

        This shows the other side of a branch, or a recompile.
        """
        with recording_calls(self.events):
            self.result = self.compiled(*args, **kwargs)
        return self

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Make this call six times, with its backward pass, and measure each kernel and op."""
        self.last_profile = profile(functools.partial(self.compiled, *args, **kwargs))
        return self.last_profile


class Watch(Views):
    """What the calls inside a `watch()` block ran. It is also the sequence of those calls."""

    def __len__(self) -> int:
        return len(self.calls)

    def __iter__(self) -> Iterator[Call]:
        return iter(self.calls)

    def __getitem__(self, index: Any) -> Any:
        return self.calls[index]

    def __str__(self) -> str:
        return "\n\n".join([f"{counted(len(self), 'call')}: {self.summary}", *stories(self.calls)])


@contextlib.contextmanager
def watch() -> Iterator[Watch]:
    """Record every call of compiled code that this thread makes inside the block."""
    with recording_calls() as record:
        yield Watch(record)


def explain(fn: Any, *, backend: Any = "auto", **options: Any) -> Callable[..., Explanation]:
    """`explain(fn)(*args)` compiles and runs that call in a cache of its own, and explains it.

    The options are those of `compile`.
    """
    fullgraph, dynamic = options.pop("fullgraph", False), options.pop("dynamic", None)
    function = check_options(backend, fullgraph, dynamic, options)
    check_callable("explain", fn)

    def run(*args: Any, **kwargs: Any) -> Explanation:
        compiled = wrap(fn, Compiler(lambda: function, fullgraph, dynamic), explain)
        return Explanation([], compiled).again(*args, **kwargs)

    return run


NAMES.update(Explanation=Explanation, explain=explain, watch=watch)
