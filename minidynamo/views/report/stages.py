"""Each stage of the pipeline as rows of text, and the lines of source that each row comes from.

A pane has some views, a view has sections, and a section has rows. A row has its `text`, and may
have `lines` (see `Sources.link`), the `step` of tracing that made it, and a `kind` for its style.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from minidynamo.events.kernels import KernelGenerated, Origin, WrapperGenerated
from minidynamo.events.tracing import GraphBreak
from minidynamo.views import folding
from minidynamo.views.entries import Entry, Graph, counted, in_bytes, title
from minidynamo.views.guard_records import GuardRecord
from minidynamo.views.listings import subgraphs
from minidynamo.views.report.sources import Sources
from minidynamo.views.steps import Function, TracedStep, Traces, functions_of, node_in_words

Row = dict[str, Any]

PANES = {
    "Bytecode": ("traced", "rewritten"),
    "Guards": ("main", "all"),
    "Graph": ("torch", "ATen", "joint"),
    "Kernels": ("source", "loops"),
}


def row(text: str, lines: Sequence[int] = (), step: TracedStep | None = None, **more: Any) -> Row:
    optional = {key: value for key, value in {"lines": lines, **more}.items() if value}
    return {"text": text} | optional | ({"step": step.number} if step else {})


def user_stack(step: TracedStep | None) -> list[TracedStep]:
    """The step and its callers, outermost first, without those in libraries."""
    return [x for x in (*user_stack(step.caller), step) if not x.in_library] if step else []


class Stages:
    def __init__(self, traces: Traces, sources: Sources) -> None:
        self.sources, self.traces = sources, traces
        self.views: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.ops = Counter[int]()
        """For each line, the most ops that it gave to one graph."""
        for function in functions_of(traces):  # Each once, however many entries trace a part of it.
            if not function.listing.is_library:
                name = function.listing.qualified_name
                self.add("traced", function.entries, name, "", self.instruction_rows(function))
        for entry, steps in traces:
            self.made_by, lines = steps.makers(), sources.link([entry.frame.location])
            rows = (row(text, lines) for text in entry.frame.rewritten_source.splitlines())
            self.add("rewritten", {entry.number}, title(entry.frame), "", rows)
            if entry.frame.guards:
                self.add_guards(entry)
            for graph in entry.graphs_at():
                self.add_graph(entry, graph)

    def as_data(self, breaks: list[GraphBreak]) -> dict[str, Any]:
        return {
            "entries": [title(entry.frame) for entry, _ in self.traces],
            "panes": {pane: {view: self.views[view] for view in PANES[pane]} for pane in PANES},
            "ops": self.ops,
            "reasons": {at: x.reason for x in breaks for at in self.sources.link(x.stack)[-1:]},
        }

    def add(self, view: str, users: set[int], heading: str, note: str, rows: Iterable[Row]) -> None:
        """A section. `users` are the numbers of the cache entries that it belongs to."""
        section = {"heading": heading, "note": note, "entries": sorted(users), "rows": list(rows)}
        self.views[view].append(section)

    def instruction_rows(self, function: Function) -> Iterator[Row]:
        for index, each in enumerate(function.listing.instructions):
            lines, step = self.sources.link([each.location]), function.traced.get(index)
            looks = {"kind": "" if step else "faint", "isBreak": index in function.breaks}
            yield row(str(each), lines, step, **looks) | {"index": index}

    def add_guards(self, entry: Entry) -> None:
        def guard_row(guard: GuardRecord, text: str) -> Row:
            step = self.made_by.get(guard.expression)
            callers = [each.location for each in user_stack(step)[:-1]]
            return row(text, self.sources.link([*callers, guard.location]), step)

        guards = entry.frame.guards
        shown, folded = folding.fold(guards)
        main = [guard_row(each.guards[0], each.text) for each in shown]
        main += (row(f"+ {each}", kind="faint") for each in folding.summaries(folded))
        for view, rows in (("main", main), ("all", [guard_row(x, str(x)) for x in guards])):
            self.add(view, {entry.number}, title(entry.frame), counted(len(guards), "guard"), rows)

    def add_graph(self, entry: Entry, graph: Graph) -> None:
        frame, users, rows = entry.frame, {entry.number}, list(self.graph_rows(graph.module))
        name = f"{frame.graph} {graph.level}".removesuffix(" aten").removesuffix(" torch")
        if graph.level == "torch":
            self.ops |= Counter(at for x in rows if "isOp" in x for at in x.get("lines", ()))
            count = counted(sum(node.op.startswith("call") for node in entry.nodes), "op")
            self.add("torch", users, name, f"{count}, in {title(frame)}", rows)
        else:
            self.add("joint" if graph.level == "joint" else "ATen", users, name, title(frame), rows)
        for kernel in graph.kernels:
            place = users, kernel.name, f"of {name}, moves {in_bytes(kernel.bytes_moved)}"
            self.add("source", *place, self.source_rows(kernel))
            self.add("loops", *place, self.loop_rows(kernel))
        for wrapper in graph.wrappers:  # Its last function, without the kernels.
            start = wrapper.source.count("\n", 0, wrapper.source.rfind("\ndef ") + 1)
            self.add("source", users, "wrapper", f"of {name}", self.source_rows(wrapper)[start:])

    def origin(self, *origins: Origin) -> list[int]:
        """The lines that these ops come from, ending with the innermost of the last."""
        lines = self.sources.link(line for origin in origins for line in origin.stack)
        return list(dict.fromkeys(lines[::-1]))[::-1]

    def graph_rows(self, module: GraphModule, indent: str = "") -> Iterator[Row]:
        children = subgraphs(module)  # Each goes by its name, and is listed at the end.
        for node in (
            x for x in module.graph.nodes if x.op != "get_attr" or x.target not in children
        ):
            text = (
                indent + node_in_words(node) + ("  # backward" if node.meta.get("backward") else "")
            )
            is_op = node.op.startswith("call")
            yield row(text, self.origin(Origin.of(node)), self.made_by.get(node), isOp=is_op)
        for name, child in children.items():
            yield row(f"{indent}def {name}:")
            yield from self.graph_rows(child, f"{indent}    ")

    def source_rows(self, code: KernelGenerated | WrapperGenerated) -> list[Row]:
        lines = zip(code.source.splitlines(), code.line_origins, strict=True)
        return [row(text, self.origin(*origins)) for text, origins in lines]

    def loop_rows(self, kernel: KernelGenerated) -> Iterator[Row]:
        names = [None] * len(kernel.sizes) + [each.node for each in kernel.statements]
        for text, name in itertools.zip_longest(kernel.loops.splitlines(), names):
            yield row(text or "", self.origin(*(x for x in kernel.origins if x.node == name)))
