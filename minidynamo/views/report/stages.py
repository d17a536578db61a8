"""Each stage of the pipeline as rows of text, and where each row comes from.

A pane has some views, a view has sections, and a section has rows. A row has its `text`, and may
have the numbers of the origins that it comes `from`, and a `kind` for its style.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from minidynamo.events.kernels import KernelGenerated, Origin, WrapperGenerated
from minidynamo.events.tracing import GraphBreak, Location
from minidynamo.views import folding
from minidynamo.views.entries import Entry, Graph, counted, in_bytes, title
from minidynamo.views.guard_records import GuardRecord
from minidynamo.views.listings import subgraphs
from minidynamo.views.report.modules import Modules
from minidynamo.views.report.sources import Sources, Table
from minidynamo.views.steps import Traces, node_in_words

Row = dict[str, Any]

PANES = {
    "bytecode": ("traced", "rewritten"),
    "guards": ("main", "all"),
    "graph": ("torch", "ATen", "joint"),
    "kernels": ("source", "loops"),
}


def row(text: str, origins: Sequence[int] = (), **more: Any) -> Row:
    return {"text": text} | {key: it for key, it in {"from": origins, **more}.items() if it}


class Stages:
    def __init__(self, traces: Traces, sources: Sources, modules: Modules) -> None:
        self.sources, self.modules, self.traces, self.origins = sources, modules, traces, Table()
        self.views: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for self.entry, steps in traces:
            frame = self.entry.frame
            self.guarded_by = {guard: x.number for x in steps for guard in x.guards}
            self.made_by = {node.name: x.number for x in steps for node in x.nodes}
            start = [self.origin([frame.location], (), None)]
            rows = (row(text, start) for text in frame.rewritten_source.splitlines())
            self.add("rewritten", title(frame), "", rows)
            self.add_guards(self.entry)
            for graph in self.entry.graphs_at():
                self.add_graph(self.entry, graph)

    def as_data(self, breaks: list[GraphBreak]) -> dict[str, Any]:
        return {
            "entries": [title(entry.frame) for entry, _ in self.traces],
            "panes": PANES,
            "views": {view: self.views[view] for views in PANES.values() for view in views},
            "origins": list(self.origins),
            "reasons": {at: x.reason for x in breaks for at in self.sources.link(x.stack)[-1:]},
        }

    def add(self, view: str, heading: str, note: str, rows: Iterable[Row], **more: Any) -> None:
        section = {"heading": heading, "note": note, "entry": self.entry.number, "rows": [*rows]}
        self.views[view].append(section | more)

    def origin(self, stack: Sequence[Location], modules: tuple[int, ...], step: int | None) -> int:
        return self.origins[tuple(self.sources.link(stack)), modules, step]

    def of_ops(self, ops: Iterable[Origin]) -> list[int]:
        facts = (
            (x.stack, self.modules.among(x.modules), self.made_by.get(x.captured)) for x in ops
        )
        return [*dict.fromkeys(itertools.starmap(self.origin, facts))]

    def add_guards(self, entry: Entry) -> None:
        def guard_row(guard: GuardRecord, text: str, is_of_many: bool = False, **more: Any) -> Row:
            modules = () if is_of_many else self.modules.on_path(guard.path)
            step = self.guarded_by.get(guard.expression)
            return row(text, [self.origin([guard.location], modules, step)], **more)

        guards, main = entry.frame.guards, list[Row]()
        shown, folded = folding.fold(guards)
        for line in shown:  # One on `h[0..11]` gives way to that on `h[2]`, when that is chosen.
            layers = line.layers
            main.append(guard_row(line.guards[0], line.text, bool(layers)))
            main += (guard_row(x.guards[0], x.text, isOfOneLayer=True) for x in layers)
        main += (row(f"+ {each}", kind="faint") for each in folding.summaries(folded))
        every = [guard_row(each, str(each)) for each in guards]
        for view, rows in (("main", main), ("all", every)) if guards else ():
            self.add(view, title(entry.frame), counted(len(guards), "guard"), rows)

    def add_graph(self, entry: Entry, graph: Graph) -> None:
        frame, rows = entry.frame, self.graph_rows(graph.module)
        name = f"{frame.graph} {graph.level}".removesuffix(" aten").removesuffix(" torch")
        if graph.level == "torch":
            count = counted(sum(node.op.startswith("call") for node in entry.nodes), "op")
            self.add("torch", name, f"{count}, in {title(frame)}", rows)
        else:
            self.add("joint" if graph.level == "joint" else "ATen", name, title(frame), rows)
        for kernel in graph.kernels:
            note = f"of {name}, moves {in_bytes(kernel.bytes_moved)}"
            apart = [
                row(f"not fused with {x.node}: {x.reason}", kind="why") for x in kernel.refusals
            ]
            self.add("source", kernel.name, note, [*apart, *self.code_rows(kernel)], isWhole=True)
            self.add("loops", kernel.name, note, [*apart, *self.loop_rows(kernel)], isWhole=True)
        for wrapper in graph.wrappers:  # Its last function, without the kernels.
            start = wrapper.source.count("\n", 0, wrapper.source.rfind("\ndef ") + 1)
            self.add("source", "wrapper", f"of {name}", self.code_rows(wrapper, start))

    def graph_rows(self, module: GraphModule, indent: str = "") -> Iterator[Row]:
        children = subgraphs(module)  # Each goes by its name, and is listed at the end.
        for node in module.graph.nodes:
            if node.op != "get_attr" or node.target not in children:
                text = node_in_words(node) + ("  # backward" if node.meta.get("backward") else "")
                is_op = node.op.startswith("call")
                yield row(indent + text, self.of_ops([Origin.of(node)]), isOp=is_op)
        for name, child in children.items():
            yield row(f"{indent}def {name}:")
            yield from self.graph_rows(child, f"{indent}    ")

    def code_rows(self, code: KernelGenerated | WrapperGenerated, start: int = 0) -> list[Row]:
        lines = [*zip(code.source.splitlines(), code.line_origins, strict=True)][start:]
        return [row(text, self.of_ops(origins)) for text, origins in lines]

    def loop_rows(self, kernel: KernelGenerated) -> Iterator[Row]:
        names = [None] * len(kernel.sizes) + [each.node for each in kernel.statements]
        for text, name in itertools.zip_longest(kernel.loops.splitlines(), names):
            yield row(text or "", self.of_ops(x for x in kernel.origins if x.node == name))
