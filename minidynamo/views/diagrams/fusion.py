"""Draw what the generated code runs: kernels around their ops, and the calls left to ATen."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from torch.fx import Node

from minidynamo.events.kernels import KernelGenerated
from minidynamo.views import drawing
from minidynamo.views.diagrams.dataflow import MEANINGS, Picture
from minidynamo.views.diagrams.graphs import heading_of
from minidynamo.views.diagrams.outline import Op, Part, is_pick, shortened
from minidynamo.views.drawing import Diagram, note
from minidynamo.views.entries import Graph, Record, counted, in_bytes
from minidynamo.views.focus import Focus
from minidynamo.views.listings import type_of

MOST_OPS_IN_OPEN_KERNELS = 20
MOST_STEPS = 24
"""Of a module that was asked for, before they fold."""


def feeds(first: KernelGenerated | None, second: KernelGenerated) -> bool:
    """Whether the second loads what the first stores. None stands for a call or an input."""
    if first is None or first is second:
        return True
    stored = {each.buffer for each in first.statements if each.op == "store"}
    return any(each.op != "store" and each.buffer in stored for each in second.statements)


def is_number(node: Node) -> bool:
    return node.op != "placeholder" and type_of(node).startswith("Sym")


def parts_in(graph: Graph, calls: set[str]) -> list[Part]:
    """A part for each kernel and call. Views cost nothing, so arrows pass through them."""
    nodes, kernels, ends = graph.nodes, graph.kernels, ("placeholder", "output")
    returned = graph.module.graph.output_node().all_input_nodes
    calls = calls | {node.name for node in returned if is_number(node)}
    outside = {node: Op(node) for name, node in nodes.items() if name in calls or node.op in ends}
    inside = [{node: Op(node) for node in graph.nodes_of(kernel)} for kernel in kernels]
    makers = {node: [op] for ops in (*inside[::-1], outside) for node, op in ops.items()}
    storers: dict[Node, list[Op]] = defaultdict(list)  # Several kernels may compute one op.
    for kernel, ops in zip(kernels, inside, strict=True):
        for each in kernel.statements:
            if each.op == "store" and each.buffer in nodes:
                storers[nodes[each.buffer]] += (ops[x] for x in ops if x.name == each.node)
    makers |= {node: ops for node, ops in storers.items() if ops}

    def producers(node: Node, own: dict[Node, Op]) -> Iterator[tuple[Op, Node]]:
        """Each with the result that is read from it."""
        for result in node.all_input_nodes:
            maker = result
            while maker not in makers and maker.all_input_nodes:
                result = maker if is_pick(maker) else maker.all_input_nodes[0]
                maker = maker.all_input_nodes[0]
            for op in makers.get(maker, []):
                yield own.get(op.node, op), result

    homes = {op: kernel for kernel, ops in zip(kernels, inside, strict=True) for op in ops.values()}
    copies = Counter(op.node for op in homes)
    for ops in (outside, *inside):
        for node, op in ops.items():
            for producer, result in dict.fromkeys(producers(node, ops)):
                # A kernel that computes only a piece of a `stack` reads only that piece's input.
                if copies[node] < 2 or feeds(homes.get(producer), homes[op]):
                    op.reads(producer, result)
    parts = [Part("op", ops=[op]) for node, op in outside.items() if node.name in calls]
    pairs = zip(kernels, inside, strict=True)
    parts += [Part("kernel", ops=[*ops.values()], kernel=kernel) for kernel, ops in pairs if ops]
    order = {node: number for number, node in enumerate(nodes.values())}
    return sorted(parts, key=lambda part: order[part.ops[-1].node])


def draw_fusion(record: Record, fold: bool) -> Diagram:
    diagram, letters, focus = Diagram.blank("fusion"), dict[Hashable, str](), Focus.of(record)
    for entry in record.entries():
        graphs = [graph for graph in entry.graphs_at() if graph.wrappers]
        for place, graph in enumerate(graphs):
            reasons = {x.node: f"not fused: {x.reason}" for x in graph.wrappers[0].unfused}
            if graph.level == "torch":
                fused = {name for kernel in graph.kernels for name in kernel.nodes}
                ops = (x for x in entry.nodes if x.op.startswith("call") and x.name not in fused)
                reasons = {x.name: "" for x in ops if x.target is not operator.getitem} | reasons
            parts = parts_in(graph, set(reasons))
            parts = [part for part in parts if any(focus.holds(op.modules) for op in part.ops)]
            kernels = [part.kernel for part in parts if part.kernel]
            moved = in_bytes(sum(kernel.bytes_moved for kernel in kernels))
            calls = counted(len(parts) - len(kernels), "library call")
            counts = note(f"{calls}; {counted(len(kernels), 'kernel')}, moving {moved}")
            room = MOST_OPS_IN_OPEN_KERNELS // (2 if focus.paths else 1)  # It has longer lines.
            is_open = not fold or sum(len(part.ops) for part in parts) <= room
            parts = (
                parts if is_open or (focus.paths and len(parts) <= MOST_STEPS) else shortened(parts)
            )
            picture = Picture(f"{entry.name}_{place}", entry, graph.module, focus, parts, letters)
            picture.remarks = reasons if is_open else {}
            picture.opens_kernels, picture.names_modules = is_open, not is_open
            picture.most_panels = 2 if graph.level == "aten" else 1
            picture.draw(diagram, [*heading_of(entry, graph, graphs), counts])
    meanings = MEANINGS | {drawing.FOLDED: "folded steps"}
    return diagram.finish(meanings, "outside a kernel: a library call", abreast=5)
