"""Draw each kernel's loop IR: its loops as frames, around the flow from loads to stores."""

import re
from collections import defaultdict
from collections.abc import Hashable

from minidynamo.events.kernels import KernelGenerated
from minidynamo.views import drawing
from minidynamo.views.diagrams.dataflow import kernel_heading
from minidynamo.views.drawing import Diagram, Row, code, note, wrapped
from minidynamo.views.entries import Record, counted
from minidynamo.views.focus import Focus
from minidynamo.views.kernel_records import LoopStatement

MOST_KERNELS = 3
MOST_ROWS = 9
MEANINGS = {
    drawing.KERNEL: "kernel",
    drawing.GIVEN: "load",
    drawing.COMPUTED: "arithmetic",
    drawing.FOLDED: "reduction",
    drawing.RETURNED: "store",
}


def draw_loops(record: Record, fold: bool) -> Diagram:
    diagram, focus = Diagram.blank("loops"), Focus.of(record)
    alike: dict[Hashable, list[Nest]] = defaultdict(list)
    for kernel in record.of_kind(KernelGenerated):
        if any(focus.holds(origin.modules) for origin in kernel.origins):
            work = tuple((each.op, each.operands) for each in kernel.statements)
            alike[(kernel.sizes, work) if fold else len(alike)].append(Nest(kernel, fold))
    groups = [*alike.values()]
    busiest = sorted(groups, key=lambda nests: -len(nests) * nests[0].kernel.bytes_moved)
    is_many = sum(len(nests[0].body) for nests in groups) > 30
    left_out = busiest[MOST_KERNELS:] if fold and is_many else []
    for number, nests in enumerate(groups):
        if nests not in left_out:
            nests[0].draw(diagram, f"kernel{number}", len(nests) - 1)
    others = counted(sum(map(len, left_out)), "more kernel")
    remarks = [f"These move the most bytes. fold=False draws {others}."] if left_out else []
    return diagram.finish(MEANINGS, *remarks, abreast=4)


class Nest:
    def __init__(self, kernel: KernelGenerated, fold: bool) -> None:
        self.kernel, self.body, self.fold = kernel, kernel.statements, fold

    def is_reduction(self, statement: LoopStatement) -> bool:
        """Only a reduction is known a pass later than its operands."""
        passes = (self.body[each].passes for each in statement.operands)
        return statement.passes > max(passes, default=statement.passes)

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

    def draw(self, canvas: Diagram, name: str, twins: int) -> None:
        groups = self.groups()
        boxes = {number: f"{name}_{group[0]}" for group in groups for number in group}
        pairs = ((tail, head) for head in boxes for tail in self.body[head].operands)
        arrows = dict.fromkeys((boxes[tail], boxes[head]) for tail, head in pairs if tail in boxes)
        passes: dict[int | None, list[list[int]]] = defaultdict(list)
        for group in groups:
            passes[self.pass_of(group[0])].append(group)
        heading = kernel_heading(self.kernel)
        heading += [note(f"and {twins} more like it")] if twins else []
        with canvas.panel(name, heading + self.loops(reduced=False), drawing.KERNEL) as outer:
            for group in passes.pop(None, []):
                self.draw_group(outer, boxes[group[0]], group)
            frames = {}
            for turn, members in enumerate(passes[each] for each in sorted(passes, key=str)):
                rows = self.loops(reduced=True)
                rows += [note(f"pass {turn + 1}")] if len(passes) > 1 else []
                with outer.panel(f"{name}_pass{turn}", rows) as inner:
                    for group in members:
                        self.draw_group(inner, boxes[group[0]], group)
                        frames[boxes[group[0]]] = inner.name
            for tail, head in arrows:
                if head in frames and frames[head] != frames.get(tail):  # Spare the heading.
                    outer.edge(tail, head, lhead=frames[head], minlen="2")
                elif tail != head:
                    outer.edge(tail, head)

    def groups(self) -> list[list[int]]:
        """The arithmetic of one ATen op shares a box. In a long kernel, all of a kind do."""
        is_long = self.fold and len(self.body) > 14
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for number, statement in enumerate(self.body):
            style = self.style_of(number)
            detail = None if is_long else statement.node if style is drawing.COMPUTED else number
            if statement.op != "constant":
                groups[style, self.pass_of(number), statement.passes, detail].append(number)
        return [*groups.values()]

    def style_of(self, number: int) -> drawing.Style:
        statement = self.body[number]
        other = drawing.FOLDED if self.is_reduction(statement) else drawing.COMPUTED
        return {"load": drawing.GIVEN, "store": drawing.RETURNED}.get(statement.op, other)

    def draw_group(self, canvas: Diagram, name: str, group: list[int]) -> None:
        style = self.style_of(group[0])
        texts = drawing.abridged([*map(self.spell, group)], MOST_ROWS)
        rows = [code(row, 10) for text in texts for row in wrapped(text, 58)]
        origins = [*dict.fromkeys(self.body[each].node or "" for each in group)]
        if style is drawing.COMPUTED:
            rows += map(note, wrapped(f"from {', '.join(origins)}", 34, 2))
        ops = [each for each in self.kernel.origins if each.node in origins]
        canvas.box(name, rows, style, drawing.classes_of(ops), align="left", padding=1)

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
