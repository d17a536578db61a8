"""Draw the captured graphs, each op under the user's line, and the breaks that join them."""

import itertools
import re
from collections.abc import Sequence

from graphviz import Digraph
from torch.fx import Graph, Node

from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled, GraphBreak, GraphCaptured, parse_stack
from minidynamo.views import drawing
from minidynamo.views.drawing import Diagram, Row, bold, code, label, note, wrapped
from minidynamo.views.entries import compiled_entries, of_kind, title
from minidynamo.views.listings import (
    operation,
    quote,
    quote_innermost,
    statement,
    type_of,
)

MOST_OPS_DRAWN_SINGLY = 14
"""A larger graph is drawn with one box for each line of source."""
LINE_WIDTH = 104

HAND_OFF = {"penwidth": "2", "minlen": "2"}
MEANINGS = {
    drawing.GIVEN: "input",
    drawing.COMPUTED: "ops",
    drawing.RETURNED: "output",
    drawing.SOURCE: "your line",
    drawing.STOPPED: "graph break",
    drawing.OMITTED: "not traced",
}


def draw_graphs(record: Sequence[Event]) -> Diagram:
    diagram = Diagram.blank("graph", "TB")
    diagram.attr(compound="true")
    entries = compiled_entries(record)
    tops: dict[str, dict[str, list[str]]] = {}  # By frame and cluster, the boxes that come first.
    for number, (frame, events) in enumerate(entries):
        name = f"entry{number}"
        with diagram.subgraph(name=f"cluster_{name}") as cluster:
            heading = f"{frame.graph}: " if frame.graph else ""
            cluster.attr(
                label=label([bold(heading + title(frame))]),
                labeljust="l",
                color="#9aa5b1",
                margin="14",
            )
            if graphs := of_kind(events, GraphCaptured):
                first = Picture(cluster, graphs[0].graph_module.graph, name).draw()
            else:
                first = [f"{name}.output"]
                cluster.node(
                    first[0], label([note("no tensor ops")]), **drawing.RETURNED.attributes
                )
            tops.setdefault(frame.name, {})[f"cluster_{name}"] = first
    # Entries that stop at the same instruction share its box. Only the first tells the reason.
    steps: dict[tuple[str, ...], str] = {}
    for number, (frame, events) in enumerate(entries):
        if frame.resumes and frame.resumes not in steps:
            step = steps[frame.resumes] = f"break{len(steps)}"
            draw_break(diagram, step, frame, of_kind(events, GraphBreak), tops)
        if frame.resumes:
            tail = {"ltail": f"cluster_entry{number}"}
            diagram.edge(f"entry{number}.output", steps[frame.resumes], **tail, **HAND_OFF)
    if not entries:
        diagram.node("nothing", "nothing was compiled", **drawing.OMITTED.attributes)
    diagram.add_legend(MEANINGS)
    return diagram


def draw_break(
    diagram: Diagram,
    step: str,
    frame: FrameCompiled,
    breaks: list[GraphBreak],
    tops: dict[str, dict[str, list[str]]],
) -> None:
    """The instruction that runs natively, with an arrow to each place where it may resume."""
    rows = [bold("graph break")]
    for each in breaks:
        rows += map(drawing.literal, wrapped(each.reason, 56))
    for line in re.findall(r"\bstep_at_line_(\d+)", frame.rewritten_source)[-1:]:
        rows += map(source, wrapped(quote(frame.location._replace(line=int(line))), 56))
    diagram.node(step, label(rows), **drawing.STOPPED.attributes)
    for resume in frame.resumes:
        if resume not in tops:
            rows = [drawing.literal(resume), note("not reached, or left uncompiled")]
            diagram.node(resume, label(rows), **drawing.OMITTED.attributes)
            diagram.edge(step, resume, style="dashed")
        for cluster, (first, *others) in tops.get(resume, {}).items():
            diagram.edge(step, first, lhead=cluster, **HAND_OFF)
            for other in others:
                diagram.edge(step, other, style="invis", minlen="2")


class Picture:
    """One graph inside its cluster."""

    def __init__(self, cluster: Digraph, graph: Graph, prefix: str) -> None:
        self.cluster, self.graph = cluster, graph
        self.ops = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        self.boxes = {node: f"{prefix}.{node.name}" for node in graph.nodes}
        """The box in which each node is drawn."""
        self.boxes[graph.output_node()] = f"{prefix}.output"
        rows = (row for op in self.ops for row in source_rows(op, LINE_WIDTH))
        self.width = max(drawing.width_of(rows), 540)

    def draw(self) -> list[str]:
        """Returns the boxes that no arrow leads to."""
        inputs = self.graph.find_nodes(op="placeholder")
        for _, group in itertools.groupby(self.ops, lambda op: op.stack_trace):
            if len(self.ops) <= MOST_OPS_DRAWN_SINGLY:
                self.draw_ops([*group])
            else:
                absorbed = self.draw_line([*group])
                inputs = [node for node in inputs if node not in absorbed]
        for node in inputs:
            rows = [code(node.name), note(type_of(node))]
            self.cluster.node(self.boxes[node], label(rows), **drawing.GIVEN.attributes)
        output = self.graph.output_node()
        results = ", ".join(node.name for node in output.all_input_nodes)
        rows = [*map(code, wrapped(f"return {results}", 44))]
        self.cluster.node(self.boxes[output], label(rows), **drawing.RETURNED.attributes)

        pairs = ((each, node) for node in self.graph.nodes for each in node.all_input_nodes)
        arrows = dict.fromkeys((self.boxes[tail], self.boxes[head]) for tail, head in pairs)
        neighbours = set(itertools.pairwise(dict.fromkeys(self.boxes.values())))
        for tail, head in arrows:
            if tail != head:  # A heavy arrow is kept straight.
                self.cluster.edge(tail, head, weight="9" if (tail, head) in neighbours else "1")
        heads = {head for tail, head in arrows if tail != head}
        if self.ops and self.boxes[output] not in heads:  # It only writes. Its end still goes last.
            self.cluster.edge(self.boxes[self.ops[-1]], self.boxes[output], style="invis")
            heads.add(self.boxes[output])
        return [box for box in dict.fromkeys(self.boxes.values()) if box not in heads]

    def draw_ops(self, ops: list[Node]) -> None:
        """A box for each op of one line. The first quotes the line."""
        for op in ops:
            heading = source_rows(op, 48) if op is ops[0] else []
            rows = [*map(code, wrapped(statement(op, op.name), 44))]
            lines = (
                [] if heading else [f"line {at.line}" for at in parse_stack(op.stack_trace)[-1:]]
            )
            rows += map(note, wrapped(", ".join(filter(None, [type_of(op), *lines])), 48))
            self.add_box(op, label(rows, heading=map(source, heading)))

    def draw_line(self, ops: list[Node]) -> list[Node]:
        """One box for all of `ops`. Returns the weights that it lists: no other line reads them."""
        weights = [
            node
            for node in dict.fromkeys(each for op in ops for each in op.all_input_nodes)
            if is_weight(node) and all(user in ops for user in node.users)
        ]
        first, *others = wrapped(", ".join(map(operation, ops)), 60)
        rows: list[Row] = [(code(first), note(type_of(ops[-1])[:40])), *map(code, others)]
        if weights:
            rows += map(note, wrapped(f"reads {', '.join(each.name for each in weights)}", 96))
        self.boxes |= dict.fromkeys([*ops, *weights], self.boxes[ops[0]])
        heading = map(source, source_rows(ops[0], LINE_WIDTH))
        self.add_box(ops[0], label(rows, "left", heading, self.width))
        return weights

    def add_box(self, op: Node, table: str) -> None:
        style = drawing.COMPUTED.attributes
        self.cluster.node(self.boxes[op], table, margin="0.03", **style)


def is_weight(node: Node) -> bool:
    """An input that was reached through a module, which its name starts with."""
    return node.op == "placeholder" and node.name.startswith("self_")


def source_rows(op: Node, width: int) -> list[str]:
    return wrapped(quote_innermost(op.stack_trace), width)


def source(row: str) -> str:
    return code(row, size=10, color=drawing.FAINT)
