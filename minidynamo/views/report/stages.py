"""Each stage of the pipeline as rows of text, and the lines of source that each row comes from.

A pane has some views, a view has sections, and a section has rows. A row has its `text`, and may
have `lines` (see `Sources.link`), the `step` of tracing that made it, and a `kind` for its style.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from minidynamo.codegen.source import user_line
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.tracing import GraphBreak
from minidynamo.views import folding
from minidynamo.views.diagrams.outline import stack_of
from minidynamo.views.entries import Entry, Graph, counted, in_bytes, title
from minidynamo.views.guard_records import GuardRecord
from minidynamo.views.listings import subgraphs
from minidynamo.views.report.sources import Sources
from minidynamo.views.steps import Function, TracedStep, Traces, functions_of, node_in_words

Row = dict[str, Any]
Named = dict[str, list[Node]]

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
        # The nodes that kernels name. The ATen graph of an entry from before the record is gone.
        named = {} if frame.is_earlier else {key: [node] for key, node in graph.nodes.items()}
        for kernel in graph.kernels:
            own = named[kernel.name] = [] if frame.is_earlier else graph.nodes_of(kernel)
            place = users, kernel.name, f"of {name}, moves {in_bytes(kernel.bytes_moved)}"
            self.add("source", *place, self.kernel_rows(kernel, own or entry.nodes))
            self.add("loops", *place, self.loop_rows(kernel, named))
        for wrapper in graph.wrappers:
            self.add("source", users, "wrapper", f"of {name}", self.wrapper_rows(wrapper, named))

    def origin(self, *nodes: Node) -> list[int]:
        """The lines that these nodes come from, ending with the innermost of the last node."""
        lines = self.sources.link(line for node in nodes for line in stack_of(node.stack_trace))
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
            yield row(text, self.origin(node), self.made_by.get(node), isOp=is_op)
        for name, child in children.items():
            yield row(f"{indent}def {name}:")
            yield from self.graph_rows(child, f"{indent}    ")

    def kernel_rows(self, kernel: KernelGenerated, nodes: list[Node]) -> Iterator[Row]:
        """A kernel quotes a node's line in a comment, which holds for the lines under it."""
        quoted = defaultdict(list)
        for node in nodes:
            quoted[user_line(node)].append(node)
        lines, indent = list[int](), ""
        for text in kernel.source.rstrip().split("\n"):
            mark, _, comment = text.strip().partition(" ")
            if mark in ("#", "//") and comment in quoted:
                lines, indent = self.origin(*quoted[comment]), text[: text.index(mark)]
            elif not text.startswith(" "):
                lines = []
            yield row(text, lines if text.startswith(indent) else [])

    def loop_rows(self, kernel: KernelGenerated, named: Named) -> Iterator[Row]:
        names = [None] * len(kernel.sizes) + [each.node for each in kernel.statements]
        for text, name in itertools.zip_longest(kernel.loops.splitlines(), names):
            yield row(text or "", self.origin(*named.get(name or "", [])))

    def wrapper_rows(self, wrapper: WrapperGenerated, named: Named) -> Iterator[Row]:
        """Its last function, in which a statement begins with the name of its node or kernel."""
        for text in wrapper.source[wrapper.source.rfind("\ndef ") + 1 :].rstrip().split("\n"):
            found = re.match(r"    (\w+)(?:\(| = )", text)
            yield row(text, self.origin(*named.get(found[1], [])) if found else [])
