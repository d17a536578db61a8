"""Draw what the generated code runs: kernels around their ops, and the calls left to ATen."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch.fx import Graph, Node

from minidynamo.events import Event
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import GraphLowered
from minidynamo.events.tracing import GraphCaptured
from minidynamo.views import drawing
from minidynamo.views.diagrams.dataflow import MEANINGS
from minidynamo.views.diagrams.graphs import heading_of, picture_of
from minidynamo.views.diagrams.outline import Op, Part, shortened
from minidynamo.views.drawing import Diagram, note
from minidynamo.views.entries import compiled_entries, counted, in_bytes

MOST_OPS_IN_OPEN_KERNELS = 20


def generated(
    events: Sequence[Event],
) -> Iterator[tuple[str, Graph, list[KernelGenerated], WrapperGenerated]]:
    """A lowered graph is followed by its kernels and then its wrapper, and comes with its level.

    NumPy calls are not lowered: their kernels belong to the captured graph.
    """
    graphs: list[tuple[str, Graph, list[KernelGenerated]]] = []
    for event in events:
        if isinstance(event, GraphCaptured):
            graphs = [("calls", event.graph_module.graph, [])]
        elif isinstance(event, GraphLowered):
            graphs[1:] = [(event.level, event.graph_module.graph, [])]
        elif isinstance(event, KernelGenerated) and graphs:
            graphs[-1][2].append(event)
        elif isinstance(event, WrapperGenerated) and graphs:
            yield (*graphs.pop(), event)


def parts_in(graph: Graph, kernels: list[KernelGenerated], calls: set[str]) -> list[Part]:
    """A part for each kernel and call. Views cost nothing, so arrows pass through them."""
    nodes: dict[str | None, Node] = {node.name: node for node in graph.nodes}
    outside = {
        x: Op(x) for x in graph.nodes if x.name in calls or x.op in ("placeholder", "output")
    }
    inside = [{nodes[x]: Op(nodes[x]) for x in kernel.nodes if x in nodes} for kernel in kernels]
    makers = {node: [op] for ops in (*inside[::-1], outside) for node, op in ops.items()}
    storers: dict[Node, list[Op]] = defaultdict(list)  # Several kernels may compute one op.
    for kernel, ops in zip(kernels, inside, strict=True):
        for each in kernel.statements:
            if each.op == "store" and each.buffer in nodes and nodes.get(each.node) in ops:
                storers[nodes[each.buffer]].append(ops[nodes[each.node]])
    makers |= storers

    def producers(node: Node, own: dict[Node, Op]) -> Iterator[Op]:
        for each in node.all_input_nodes:
            while each not in makers and each.all_input_nodes:
                each = each.all_input_nodes[0]
            for op in makers.get(each, []):
                yield own.get(op.node, op)

    for ops in (outside, *inside):
        for node, op in ops.items():
            for producer in dict.fromkeys(producers(node, ops)):
                op.reads(producer)
    parts = [Part("op", ops=[op]) for node, op in outside.items() if node.name in calls]
    pairs = zip(kernels, inside, strict=True)
    parts += [Part("kernel", ops=[*ops.values()], kernel=kernel) for kernel, ops in pairs if ops]
    order = {node: number for number, node in enumerate(graph.nodes)}
    return sorted(parts, key=lambda part: order[part.ops[-1].node])


def draw_fusion(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("fusion", "TB")
    for number, (frame, events) in enumerate(compiled_entries(record)):
        graphs = [*generated(events)]
        for place, (level, graph, kernels, wrapper) in enumerate(graphs):
            reasons = {each.node: f"not fused: {each.reason}" for each in wrapper.unfused}
            if level == "calls":
                fused = {name for kernel in kernels for name in kernel.nodes}
                ops = (x for x in graph.nodes if x.op.startswith("call") and x.name not in fused)
                reasons = {x.name: "" for x in ops if x.target is not operator.getitem} | reasons
            parts = parts_in(graph, kernels, set(reasons))
            picture = picture_of(f"entry{number}_{place}", [], events, diagram)
            picture.most_panels = 2 if level == "aten" else 1
            if not fold or sum(len(part.ops) for part in parts) <= MOST_OPS_IN_OPEN_KERNELS:
                picture.remarks, picture.opens_kernels = reasons, True
            else:
                parts, picture.names_modules = shortened(parts), True
            moved = in_bytes(sum(kernel.bytes_moved for kernel in kernels))
            calls = counted(len(reasons), "library call")
            heading = heading_of(frame, [each[0] for each in graphs], place)
            heading.append(note(f"{calls}; {counted(len(kernels), 'kernel')}, moving {moved}"))
            picture.draw(diagram, heading, parts)
            picture.draw_insides(diagram)
    diagram.tile(5)
    meanings = MEANINGS | {drawing.FOLDED: "folded steps"}
    return diagram.finish(meanings, "outside a kernel: a library call")
