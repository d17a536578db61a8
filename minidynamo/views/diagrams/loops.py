"""Draw each kernel's loop IR: its loops as frames, around the flow from loads to stores."""

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from graphviz import Digraph

from minidynamo.events import Event
from minidynamo.events.kernels import KernelGenerated, LoopStatement
from minidynamo.events.tracing import Location, parse_stack
from minidynamo.views import drawing
from minidynamo.views.diagrams.dataflow import kernel_heading
from minidynamo.views.diagrams.fusion import generated
from minidynamo.views.drawing import Diagram, Row, add_box, code, label, note, panel, wrapped
from minidynamo.views.entries import counted

MOST_KERNELS = 4
MOST_ROWS = 10
MEANINGS = {
    drawing.KERNEL: "kernel",
    drawing.GIVEN: "load",
    drawing.COMPUTED: "arithmetic, by ATen op",
    drawing.FOLDED: "reduction",
    drawing.RETURNED: "store",
}


def draw_loops(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("loops", "TB")
    alike: dict[Hashable, list[Nest]] = defaultdict(list)
    for lowered, kernels, _ in generated(record):
        stacks = {node.name: node.stack_trace for node in lowered.graph_module.graph.nodes}
        for kernel in kernels:
            work = tuple((each.op, each.operands) for each in kernel.statements)
            alike[(kernel.sizes, work) if fold else len(alike)].append(Nest(kernel, stacks, fold))
    groups = [*alike.values()]
    busiest = sorted(groups, key=lambda nests: -len(nests) * nests[0].kernel.bytes_moved)
    left_out = busiest[MOST_KERNELS:] if fold else []
    for number, nests in enumerate(groups):
        if nests not in left_out:
            nests[0].draw(diagram, f"kernel{number}", len(nests) - 1)
    diagram.tile(4)
    others = counted(sum(map(len, left_out)), "more kernel")
    remarks = [f"These move the most bytes. fold=False draws the {others}."] * bool(left_out)
    return diagram.finish(MEANINGS, *remarks)


class Nest:
    def __init__(self, kernel: KernelGenerated, stacks: dict[str, str | None], fold: bool) -> None:
        self.kernel, self.stacks, self.fold = kernel, stacks, fold
        self.body = kernel.statements
        self.boxes: dict[int, str] = {}

    def is_reduction(self, statement: LoopStatement) -> bool:
        return any(
            self.body[each].passes < statement.passes for each in statement.operands
        ) and all(self.body[each].passes < statement.passes for each in statement.operands)

    def pass_of(self, number: int) -> int | None:
        """Which pass over the reduced loops a statement is in. None if it is outside them."""
        statement = self.body[number]
        if self.is_reduction(statement):
            return statement.passes - 1
        if not statement.axes & self.kernel.reduced:
            return None
        if statement.operands:
            return statement.passes
        readers = (n for n, each in enumerate(self.body) if number in each.operands)
        return min((self.pass_of(each) or 0 for each in readers), default=0)

    def loops(self, reduced: bool) -> list[Row]:
        axes = [n for n in range(len(self.kernel.sizes)) if (n in self.kernel.reduced) == reduced]
        headers = (f"for i{axis} in range({self.kernel.sizes[axis]}):" for axis in axes)
        return [code("  " * depth + header) for depth, header in enumerate(headers)]

    def draw(self, canvas: Digraph, name: str, twins: int) -> None:
        passes: dict[int | None, list[int]] = defaultdict(list)
        for number, statement in enumerate(self.body):
            if statement.op != "constant":
                passes[self.pass_of(number)].append(number)
        heading = kernel_heading(self.kernel) + [note(f"and {twins} more like it")] * bool(twins)
        with panel(canvas, name, heading + self.loops(reduced=False), drawing.KERNEL) as outer:
            self.draw_statements(outer, name, passes.pop(None, []))
            for turn, numbers in sorted(passes.items()):
                rows = self.loops(reduced=True) + [note(f"pass {(turn or 0) + 1}")] * (
                    len(passes) > 1
                )
                with panel(outer, f"{name}_pass{turn}", rows) as inner:
                    self.draw_statements(inner, name, numbers)
            pairs = ((tail, head) for head in self.boxes for tail in self.body[head].operands)
            arrows = ((self.boxes.get(tail), self.boxes[head]) for tail, head in pairs)
            outer.edges(
                (tail, head) for tail, head in dict.fromkeys(arrows) if tail not in (None, head)
            )

    def style_of(self, number: int) -> drawing.Style:
        statement = self.body[number]
        other = drawing.FOLDED if self.is_reduction(statement) else drawing.COMPUTED
        return {"load": drawing.GIVEN, "store": drawing.RETURNED}.get(statement.op, other)

    def draw_statements(self, canvas: Digraph, name: str, numbers: list[int]) -> None:
        """The arithmetic of one ATen op shares a box. In a long kernel, so do the loads."""
        is_long = self.fold and len(self.body) > 20

        def home(number: int) -> tuple[drawing.Style, object]:
            style = self.style_of(number)
            if style is drawing.COMPUTED:
                return style, None if is_long else self.body[number].node
            return style, None if is_long else number

        ordered = sorted(
            numbers, key=lambda n: (self.body[n].op != "load", self.body[n].op == "store")
        )
        for (style, _), run in itertools.groupby(ordered, home):
            group = [*run]
            self.boxes |= dict.fromkeys(group, f"{name}_{group[0]}")
            shown = group[: MOST_ROWS - 1] if self.fold and len(group) > MOST_ROWS else group
            rows = [code(row, 10) for each in shown for row in wrapped(self.spell(each), 44)]
            rows += [note(f"and {len(group) - len(shown)} more")] * (shown != group)
            origins = [*dict.fromkeys(self.body[each].node or "" for each in group)]
            if style in (drawing.COMPUTED, drawing.FOLDED):
                rows += map(note, wrapped(f"from {', '.join(origins)}", 40, 2))
            lines: list[Location] = [
                x for each in origins for x in parse_stack(self.stacks.get(each))
            ]
            add_box(canvas, self.boxes[group[0]], label(rows, "left", padding=1), style, lines)

    def spell(self, number: int) -> str:
        """With constants in place of their names, and a dtype only where it changes."""
        statement = self.body[number]
        text = statement.text
        for each in statement.operands:
            name, _, value = self.body[each].text.partition(" = ")
            if self.body[each].op == "constant":
                text = re.sub(rf"\bv{each}\b", value, text)
            text = text.replace(f"{name[name.find(':') :]} = ", " = ", 1)
        return text
