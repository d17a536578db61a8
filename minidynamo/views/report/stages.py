"""Each stage of the pipeline as rows of text, and the lines of source that each row comes from.

A pane has some views, a view has sections, and a section has rows. A row has its `text`, and may
have `lines` (see `Sources.link`), the `step` of tracing that made it, and a `kind` for its style.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from minidynamo.codegen.source import user_line
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import GraphLowered
from minidynamo.events.steps import Listing, SegmentTraced
from minidynamo.events.tracing import FrameCompiled, GraphCaptured, GuardRecord, parse_stack
from minidynamo.views import folding
from minidynamo.views.entries import Entry, counted, in_bytes, of_kind, title
from minidynamo.views.report.sources import Sources
from minidynamo.views.steps import Steps, TracedStep, node_in_words

Row = dict[str, Any]

PANES = {
    "Bytecode": ("traced", "rewritten"),
    "Guards": ("main", "all"),
    "Graph": ("torch", "ATen", "joint"),
    "Kernels": ("source", "loops"),
}


def row(
    text: str, lines: Sequence[int] = (), step: TracedStep | None = None, kind: str = ""
) -> Row:
    optional = {"lines": lines, "kind": kind}
    made_by = {"step": step.number} if step else {}
    return {"text": text} | {key: value for key, value in optional.items() if value} | made_by


def user_stack(step: TracedStep | None) -> list[TracedStep]:
    return [*user_stack(step.caller), *[step] * (not step.in_library)] if step else []


class Stages:
    def __init__(self, traces: Sequence[tuple[Entry, Steps]], sources: Sources) -> None:
        self.sources = sources
        self.titles: list[str] = []
        """Of the compiled entries. A section names those that it belongs to by their index."""
        self.views: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.listings: dict[Listing, dict[str, Any]] = {}
        for entry, steps in traces:
            if isinstance(frame := entry.outcome, FrameCompiled):
                self.titles.append(title(frame))
                self.add_bytecode(frame, entry, steps)
                self.add_guards(frame, steps)
                self.add_graphs(frame, entry, steps)

    def as_data(self) -> dict[str, Any]:
        panes = {pane: {view: self.views[view] for view in PANES[pane]} for pane in PANES}
        return {"entries": self.titles, "panes": panes}

    def add(self, view: str, heading: str, note: str, rows: Iterable[Row]) -> dict[str, Any]:
        entries = [len(self.titles) - 1]
        section = {"heading": heading, "note": note, "entries": entries, "rows": list(rows)}
        self.views[view].append(section)
        return section

    def add_bytecode(self, frame: FrameCompiled, entry: Entry, steps: Steps) -> None:
        own = [step for step in steps if not step.in_library]
        for step in own:
            instruction = self.rows_of_listing(step.event.listing)[step.event.at]
            if "step" not in instruction:
                instruction["step"] = step.number
                instruction.pop("kind", None)
        for segment in of_kind(entry.events, SegmentTraced):
            if segment.stop is not None and not segment.listing.is_library:
                self.rows_of_listing(segment.listing)[segment.stop]["isBreak"] = True
        lines = self.sources.link([frame.location])
        rows = (row(text, lines) for text in frame.rewritten_source.splitlines())
        self.add("rewritten", title(frame), "", rows)

    def rows_of_listing(self, listing: Listing) -> list[Row]:
        """A function is listed once, however many entries trace a part of it."""
        if listing not in self.listings:
            rows = []
            for index, each in enumerate(listing.instructions):
                lines = self.sources.link([listing.location._replace(line=each.line)])
                rows.append(row(str(each), lines, kind="faint") | {"index": index})
            self.listings[listing] = self.add("traced", listing.qualified_name, "", rows)
        section = self.listings[listing]
        if section["entries"][-1] != len(self.titles) - 1:
            section["entries"].append(len(self.titles) - 1)
        return section["rows"]

    def add_guards(self, frame: FrameCompiled, steps: Steps) -> None:
        made_by = {guard: step for step in steps for guard in step.guards}

        def guard_row(guard: GuardRecord, text: str) -> Row:
            step = made_by.get(guard.expression)
            callers = [each.location for each in user_stack(step)[:-1]]
            return row(text, self.sources.link([*callers, guard.location]), step)

        if not frame.guards:
            return
        shown, folded = folding.fold(frame.guards)
        main = [guard_row(each.guards[0], each.text) for each in shown]
        main += (row(f"+ {each}", kind="faint") for each in folding.summaries(folded))
        count = counted(len(frame.guards), "guard")
        self.add("main", title(frame), count, main)
        self.add("all", title(frame), count, (guard_row(each, str(each)) for each in frame.guards))

    def add_graphs(self, frame: FrameCompiled, entry: Entry, steps: Steps) -> None:
        made_by = {node: step for step in steps for node in step.nodes}
        name, nodes, kernels = frame.graph or "", {}, []
        for event in entry.events:
            match event:
                case GraphCaptured():
                    note = f"{counted(event.op_count, 'op')} of {title(frame)}"
                    self.add("torch", name, note, self.graph_rows(event.graph_module, made_by))
                case GraphLowered():  # Its kernels, and then their wrapper, follow it.
                    name = f"{frame.graph} {event.level}".removesuffix(" aten")
                    nodes = {node.name: node for node in event.graph_module.graph.nodes}
                    view = "joint" if event.level == "joint" else "ATen"
                    self.add(view, name, title(frame), self.graph_rows(event.graph_module, {}))
                case KernelGenerated():
                    kernels.append(event)
                    self.add_kernel(event, name, nodes)
                case WrapperGenerated():
                    self.add_wrapper(event, name, nodes, kernels)
                    kernels = []

    def origin(self, node: Node | None) -> list[int]:
        return self.sources.link(parse_stack(node.stack_trace)) if node else []

    def graph_rows(self, module: GraphModule, made_by: dict[Node, TracedStep]) -> Iterator[Row]:
        for node in module.graph.nodes:
            text = node_in_words(node) + "  # backward" * bool(node.meta.get("backward"))
            yield row(text, self.origin(node), made_by.get(node))
        for name, child in module.named_children():
            if isinstance(child, GraphModule):
                yield row(f"def {name}:")
                for each in self.graph_rows(child, made_by):
                    yield each | {"text": f"    {each['text']}"}

    def add_kernel(self, kernel: KernelGenerated, graph: str, nodes: dict[str, Node]) -> None:
        note = f"of {graph}, moves {in_bytes(kernel.bytes_moved)}"
        own = [nodes[name] for name in kernel.nodes if name in nodes]
        self.add("source", kernel.name, note, self.generated_rows(kernel.source, own))
        texts = kernel.loops.splitlines()
        origins = [None] * len(kernel.sizes) + [each.node for each in kernel.statements]
        lines = (self.origin(nodes.get(name or "")) for name in origins)
        self.add("loops", kernel.name, note, (row(text, next(lines, [])) for text in texts))

    def add_wrapper(
        self,
        wrapper: WrapperGenerated,
        graph: str,
        nodes: dict[str, Node],
        kernels: list[KernelGenerated],
    ) -> None:
        source = wrapper.source[max(wrapper.source.rfind("\ndef call(") + 1, 0) :]
        rows = list(self.generated_rows(source, nodes.values()))
        calls = {kernel.name: kernel for kernel in kernels}
        is_aten = False
        for each in rows:  # Here a comment stands for one call of ATen, and not for what follows.
            text = each["text"].strip()
            if kernel := calls.get(text.partition("(")[0]):
                each["lines"], is_aten = self.origin(nodes.get(kernel.nodes[-1])), False
            elif text.startswith("#"):
                is_aten = True
            elif not is_aten or text.startswith(("del ", "return ")):
                each.pop("lines", None)
        self.add("source", "call", f"runs {graph}", rows)

    def generated_rows(self, source: str, nodes: Iterable[Node]) -> Iterator[Row]:
        """Generated code quotes a node's line in a comment, which holds for the lines under it."""
        quoted = {user_line(node): node for node in nodes}
        lines, indent = list[int](), ""
        for text in source.rstrip().split("\n"):
            mark, _, comment = text.strip().partition(" ")
            if mark in ("#", "//") and comment in quoted:
                lines, indent = self.origin(quoted[comment]), text[: text.index(mark)]
            elif not text.startswith(" "):
                lines = []
            yield row(text, lines if text.startswith(indent) else [])
