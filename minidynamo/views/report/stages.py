"""Each stage of the pipeline as rows of text, and the lines of source that each row comes from.

A pane has some views, a view has sections, and a section has rows. A row has its `text`, and may
have `lines` (see `Sources.link`), the `step` of tracing that made it, and a `kind` for its style.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from minidynamo.codegen.source import user_line
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import GraphLowered
from minidynamo.events.tracing import FrameCompiled, GraphCaptured
from minidynamo.views import folding
from minidynamo.views.entries import Entry, counted, in_bytes, of_kind, title, traced_nodes
from minidynamo.views.guard_records import GuardRecord
from minidynamo.views.report.sources import Sources
from minidynamo.views.step_recording import Listing, SegmentTraced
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
    """The step and its callers, outermost first, without those in libraries."""
    stack = []
    while step:
        stack += [step] * (not step.in_library)
        step = step.caller
    return stack[::-1]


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
        name, traced = frame.graph or "", traced_nodes(entry.events)
        # The nodes that kernels name. The ATen graph of an entry from before the record is gone.
        nodes = {} if frame.is_earlier else {node.name: node for node in traced}
        made: dict[str, list[Node]] = {}
        for event in entry.events:
            match event:
                case GraphCaptured():
                    note = f"{counted(event.op_count, 'op')}, in {title(frame)}"
                    self.add("torch", name, note, self.graph_rows(event.graph_module, made_by))
                case GraphLowered():  # Its kernels, and then their wrapper, follow it.
                    name = f"{frame.graph} {event.level}".removesuffix(" aten")
                    nodes = {node.name: node for node in event.graph_module.graph.nodes}
                    view = "joint" if event.level == "joint" else "ATen"
                    self.add(view, name, title(frame), self.graph_rows(event.graph_module, {}))
                case KernelGenerated():
                    own = made[event.name] = [nodes[each] for each in event.nodes if each in nodes]
                    note = f"of {name}, moves {in_bytes(event.bytes_moved)}"
                    self.add("source", event.name, note, self.kernel_rows(event, own or traced))
                    self.add("loops", event.name, note, self.loop_rows(event, nodes))
                case WrapperGenerated():
                    named = {key: [node] for key, node in nodes.items()} | made
                    self.add("source", "wrapper", f"of {name}", self.wrapper_rows(event, named))

    def origin(self, *nodes: Node) -> list[int]:
        """The lines that these nodes come from, ending with the innermost of the last node."""
        lines = [line for node in nodes for line in self.sources.link_trace(node.stack_trace)]
        return list(dict.fromkeys(lines[::-1]))[::-1]

    def graph_rows(self, module: GraphModule, made_by: dict[Node, TracedStep]) -> Iterator[Row]:
        for node in module.graph.nodes:
            text = node_in_words(node) + "  # backward" * bool(node.meta.get("backward"))
            is_op = {"isOp": True} if node.op.startswith("call") else {}
            yield row(text, self.origin(node), made_by.get(node)) | is_op
        for name, child in module.named_children():
            if isinstance(child, GraphModule):
                yield row(f"def {name}:")
                for each in self.graph_rows(child, made_by):
                    yield each | {"text": f"    {each['text']}"}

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

    def loop_rows(self, kernel: KernelGenerated, nodes: dict[str, Node]) -> Iterator[Row]:
        names = [None] * len(kernel.sizes) + [each.node for each in kernel.statements]
        for text, name in itertools.zip_longest(kernel.loops.splitlines(), names):
            yield row(text or "", self.origin(nodes[name]) if name in nodes else [])

    def wrapper_rows(self, wrapper: WrapperGenerated, named: dict[str, list[Node]]) -> list[Row]:
        """Its last function, in which a statement begins with the name of its node or kernel."""
        rows = []
        for text in wrapper.source[wrapper.source.rfind("\ndef ") + 1 :].rstrip().split("\n"):
            found = re.match(r"    (\w+)(?:\(| = )", text)
            rows.append(row(text, self.origin(*named.get(found[1], [])) if found else []))
        return rows
