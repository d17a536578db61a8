"""Draw what the generated code runs: kernels around their ops, and the calls left to ATen."""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterator

from torch.fx import Node

from minidynamo.events.kernels import KernelGenerated
from minidynamo.views import drawing
from minidynamo.views.diagrams.dataflow import MEANINGS, Sheet
from minidynamo.views.diagrams.outline import Op, Part, is_pick, shortened
from minidynamo.views.drawing import Diagram, note
from minidynamo.views.entries import Graph, Record, counted, in_bytes
from minidynamo.views.listings import type_of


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


def reasons_for_calls(graph: Graph) -> dict[str, str]:
    """NumPy calls that no kernel was tried for have none."""
    reasons = {each.node: f"not fused: {each.reason}" for each in graph.wrappers[0].unfused}
    fused = {name for kernel in graph.kernels for name in kernel.nodes}
    nodes = graph.nodes.values() if graph.level == "torch" else ()
    ops = (x for x in nodes if x.op.startswith("call") and x.target is not operator.getitem)
    return {x.name: "" for x in ops if x.name not in fused} | reasons


def draw_fusion(record: Record, fold: bool) -> Diagram:
    sheet = Sheet("fusion", record, fold)
    most_ops, most_steps = (10, 24) if sheet.focus.paths else (20, 0)  # In open kernels; unfolded.
    for picture in sheet.pictures(lambda graph: graph.wrappers):
        reasons = reasons_for_calls(picture.graph)
        parts = parts_in(picture.graph, set(reasons))
        parts = [part for part in parts if any(sheet.focus.holds(op.modules) for op in part.ops)]
        kernels = [part.kernel for part in parts if part.kernel]
        moved = in_bytes(sum(kernel.bytes_moved for kernel in kernels))
        calls = counted(len(parts) - len(kernels), "library call")
        picture.heading.append(note(f"{calls}; {counted(len(kernels), 'kernel')}, moving {moved}"))
        is_open = not fold or sum(len(part.ops) for part in parts) <= most_ops
        picture.remarks = reasons if is_open else {}
        picture.opens_kernels, picture.names_modules = is_open, not is_open
        picture.most_panels = 2 if picture.graph.level == "aten" else 1
        picture.draw(parts if is_open or len(parts) <= most_steps else shortened(parts))
    meanings = MEANINGS | {drawing.FOLDED: "folded steps"}
    return sheet.diagram.finish(meanings, "outside a kernel: a library call", abreast=5)
