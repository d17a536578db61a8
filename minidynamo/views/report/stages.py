"""Each stage of the pipeline as rows of text, and where each row comes from.

A view has sections, and a section has rows. A row has its `text`, and may have a `kind` for its
style. It is either at a `line` of source, or has the numbers of the origins that it comes `from`.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch.fx import GraphModule

from minidynamo.events.kernels import KernelGenerated, Origin, WrapperGenerated
from minidynamo.guards.names import with_short_paths
from minidynamo.views import folding
from minidynamo.views.entries import Entry, Graph, counted, in_bytes, title
from minidynamo.views.guard_records import GuardRecord
from minidynamo.views.listings import node_in_words, subgraphs
from minidynamo.views.report.links import Data, Links, named, paths_in, row
from minidynamo.views.step_recording import Listing
from minidynamo.views.steps import Steps


class Stages:
    def __init__(self, links: Links) -> None:
        self.links, self.entries = links, list[Data]()
        self.views: dict[str, list[Data]] = defaultdict(list)
        self.ops_by_file = Counter[str]()

    def add(self, view: str, heading: str, note: str, rows: Iterable[Data], **more: Any) -> None:
        section = {"heading": heading, "note": note, "entry": self.entry.number, "rows": [*rows]}
        self.views[view].append(section | more)

    def add_code(self, listings: Iterable[Listing], shows_paths: bool) -> None:
        """The instructions and the source, which all entries share."""
        for listing in listings:
            rows = [
                row(str(each), line=self.links.line(each.location), index=str(index))
                for index, each in enumerate(listing.instructions)
            ]
            looks = {"isWhole": True, "isHidden": listing.is_library}
            self.views["traced"].append({"heading": listing.qualified_name, "rows": rows} | looks)
        for path in sorted(self.links.files, key=lambda path: -self.ops_by_file[path]):
            self.views["lines"] += self.links.source(path, shows_paths)

    def add_entry(self, entry: Entry, steps: Steps) -> None:
        self.entry, frame = entry, entry.frame
        self.guarded_by = {guard: step for step in steps for guard in step.guards}
        self.made_by = {node.name: step for step in steps for node in step.nodes}
        reason = frame.graph_break and frame.graph_break.reason
        self.entries.append({"title": title(frame), "reason": reason, "resumes": frame.resumes})
        start = [self.links.origin([frame.location], (), None)]
        rows = (row(text, start) for text in frame.rewritten_source.splitlines())
        self.add("rewritten", title(frame), "", rows)
        self.add_guards(frame.guards)
        for graph in entry.graphs_at():
            self.add_graph(entry, graph)

    def of_ops(self, ops: Iterable[Origin]) -> list[int]:
        facts = ((x.stack, paths_in(x.modules), self.made_by.get(x.captured)) for x in ops)
        return [*dict.fromkeys(itertools.starmap(self.links.origin, facts))]

    def add_guards(self, guards: tuple[GuardRecord, ...]) -> None:
        def guard_row(guard: GuardRecord, text: str, is_of_many: bool = False, **more: Any) -> Data:
            modules = () if is_of_many else map(named, guard.path)
            step = self.guarded_by.get(guard.expression)
            return row(text, [self.links.origin([guard.location], modules, step)], **more)

        (shown, folded), main = folding.fold(guards), list[Data]()
        for line in shown:  # One on `h[0..11]` gives way to that on `h[2]`, when that is chosen.
            main.append(guard_row(line.guards[0], line.text, bool(line.layers)))
            main += (guard_row(x.guards[0], x.text, isOfOneLayer=True) for x in line.layers)
        main += (row(f"+ {each}", kind="faint") for each in folding.summaries(folded))
        every = [guard_row(each, str(each)) for each in guards]
        as_added = self.guards_as_added(guards, shown)
        for view, rows in (("main", main), ("all", every), ("added", as_added)):
            self.add(view, title(self.entry.frame), counted(len(guards), "guard"), rows)

    def guards_as_added(
        self, guards: Iterable[GuardRecord], shown: list[folding.Shown]
    ) -> list[Data]:
        """For the stepper, with those that others imply."""
        texts = {x.expression: folding.shorten(x.expression) for it in shown for x in it.guards}
        texts |= {x.guards[0].expression: x.text for x in shown if len(x.guards) == 1}
        rows = []
        for each in dict.fromkeys([*self.guarded_by, *(guard.expression for guard in guards)]):
            step = self.guarded_by.get(each)
            origins = [self.links.origin((), paths_in(step.modules) if step else (), step)]
            text, kind = (texts[each], "") if each in texts else (with_short_paths(each), "faint")
            rows.append(row(text, origins, kind=kind))
        return rows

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

    def graph_rows(self, module: GraphModule, indent: str = "") -> Iterator[Data]:
        children = subgraphs(module)  # Each goes by its name, and is listed at the end.
        for node in module.graph.nodes:
            if node.op != "get_attr" or node.target not in children:
                text = node_in_words(node) + ("  # backward" if node.meta.get("backward") else "")
                origin, is_op = Origin.of(node), node.op.startswith("call")
                self.ops_by_file.update(each.filename for each in origin.stack[-1:] if is_op)
                yield row(indent + text, self.of_ops([origin]), isOp=is_op)
        for name, child in children.items():
            yield row(f"{indent}def {name}:")
            yield from self.graph_rows(child, f"{indent}    ")

    def code_rows(self, code: KernelGenerated | WrapperGenerated, start: int = 0) -> list[Data]:
        lines = [*zip(code.source.splitlines(), code.line_origins, strict=True)][start:]
        return [row(text, self.of_ops(origins)) for text, origins in lines]

    def loop_rows(self, kernel: KernelGenerated) -> Iterator[Data]:
        names = [None] * len(kernel.sizes) + [each.node for each in kernel.statements]
        for text, name in itertools.zip_longest(kernel.loops.splitlines(), names):
            yield row(text or "", self.of_ops(x for x in kernel.origins if x.node == name))
