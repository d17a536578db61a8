"""Draw ops and the tensors that flow between them. The graph, ATen and fusion stages share this.

A large graph becomes an overview, and beside it a lettered panel for the inside of some boxes.
"""

import itertools
import re
import statistics
import string
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import Location
from minidynamo.tensors.operators import values_in
from minidynamo.views import drawing
from minidynamo.views.diagrams.outline import Op, Part, is_pick, modules_around, outline, singly
from minidynamo.views.drawing import Diagram, Row, bold, clipped, code, note, source, wrapped
from minidynamo.views.entries import Entry, Graph, Record, counted, file_name, in_bytes, title
from minidynamo.views.focus import Focus
from minidynamo.views.listings import argument, expression, operation, quote, type_of
from minidynamo.views.text import short_op

WIDTH = 40
"""Of a box, in characters."""
MOST_ARROWS = 6
"""From the inputs, or to the output. Past that, boxes name what they read and return."""
WEIGHT = re.compile(r"\._(parameters|buffers)\[")

MEANINGS = {
    drawing.GIVEN: "input",
    drawing.COMPUTED: "op",
    drawing.FOLDED: "folded ops",
    drawing.KERNEL: "kernel",
    drawing.RETURNED: "output",
    drawing.SOURCE: "your line",
    drawing.STOPPED: "graph break",
    drawing.OMITTED: "not traced",
}


class Sheet:
    """A diagram of graphs, with what all its pictures share."""

    def __init__(self, stage: str, record: Record, fold: bool) -> None:
        self.diagram, self.record, self.fold = Diagram.blank(stage), record, fold
        self.focus = Focus.of(record)
        self.letters: dict[Hashable, str] = {}
        """The panel for each signature."""

    def folded(self, ops: list[Op]) -> list[Part]:
        parts = singly([op for op in ops if self.focus.holds(op.modules)])
        depth = len(modules_around([part.ops[0] for part in parts])) if self.focus.paths else 0
        return outline(parts, depth) if self.fold else parts

    def pictures(self, is_wanted: Callable[[Graph], object]) -> Iterator["Picture"]:
        """One captured graph may be lowered into several of a level."""
        for entry in self.record.entries():
            graphs = [*filter(is_wanted, entry.graphs_at())]
            for place, graph in enumerate(graphs):
                alike = [each for each in graphs if each.kind == graph.kind]
                piece = f", {alike.index(graph) + 1} of {len(alike)}" if len(alike) > 1 else ""
                level = "calls" if graph.level == "torch" else graph.kind
                heading = [bold(f"{entry.frame.graph}: {level}{piece}"), note(title(entry.frame))]
                yield Picture(self, f"{entry.name}_{place}", entry, graph, heading)


@dataclass
class Picture:
    """One graph: its overview, and the panels that show what its folded boxes hold."""

    sheet: Sheet
    name: str
    entry: Entry
    graph: Graph
    heading: list[str]
    remarks: dict[str, str] = field(default_factory=dict)
    """Words to add to the boxes of some nodes."""
    saved: dict[str, int] = field(default_factory=dict)
    backward: list[Op] = field(default_factory=list)
    """Of a joint graph, the ops that compute gradients."""
    opens_kernels: bool = False
    names_modules: bool = False
    """Whether an op is headed by its module instead of its line."""
    most_panels: int = 3
    opened: list[Part] = field(default_factory=list)

    def draw(self, parts: list[Part]) -> None:
        self.draw_overview(parts)
        self.draw_insides()

    def draw_overview(self, parts: list[Part]) -> "Panel":
        self.is_folded, focus = any(part.children for part in parts), self.sheet.focus
        # An input of a lowered graph has the name that it had in the captured one.
        self.weights = {x.name for x in self.entry.nodes if WEIGHT.search(x.meta.get("source", ""))}
        around = modules_around([op for part in parts for op in part.ops]) if focus.paths else []
        panel = Panel(self, self.name, parts, next((x for x in around if x in focus.paths), ""))
        if not focus.paths:
            panel.returned = values_in([node.args for node in self.graph.nodes.values()][-1:])
            panel.draw(self.heading)
        elif parts:
            names = listed([path.removeprefix("self.") for path in focus.paths])
            panel.draw([bold(f"inside {names}"), *self.heading])
        return panel

    def draw_insides(self) -> None:
        """Drawing a panel may open more parts, which then come later in the list."""
        for part in self.opened:
            letter, parts = self.sheet.letters[part.signature], part.inside()
            prefix = part.module[0] if part.kind == "module" else ""
            heading = [bold(f"{letter}: inside {title_of(part, '')}")]
            if self.is_second_pass(part):
                heading.append(note("in the backward pass"))
            elif part.kind == "module":
                parts = parts + self.backward_of(part)
            Panel(self, f"{self.name}_{letter}", parts, prefix).draw(heading)

    def backward_of(self, part: Part) -> list[Part]:
        """In a joint graph, the ops that differentiate a module."""
        path = part.ops[0].modules[: part.depth + 1]
        ops = [op for op in self.backward if op.modules[: len(path)] == path]
        return outline(singly(ops), len(path))

    def is_second_pass(self, part: Part) -> bool:
        return bool(self.backward) and part.ops[0].is_backward

    def letter_of(self, part: Part) -> str | None:
        """In a joint graph, the panel of a module's forward pass shows its backward pass too."""
        if self.is_second_pass(part) and part.kind == "module":
            twins = (x for x in self.opened if x.kind == "module" and not self.is_second_pass(x))
            part = next((each for each in twins if each.module[1] == part.module[1]), part)
        return self.sheet.letters.get(part.signature)

    def open(self, parts: list[Part], is_second_pass: bool) -> None:
        """Give a panel to a pass's largest part, and to others that weigh, if there is room."""
        parts = [part for part in parts if self.is_second_pass(part) == is_second_pass]
        largest = max((len(part.ops) for part in parts), default=0)
        for part in sorted(parts, key=lambda part: -len(part.ops)):
            model = part.model
            is_rich = model.kind == "stretch" or (model.kind == "module" and len(model.ops) > 6)
            classes = {each.module[1] for each in self.opened if each.kind == "module"}
            is_new = model.kind != "module" or model.module[1] not in classes
            is_wanted = is_rich and is_new and 4 * len(part.ops) > largest
            letter = string.ascii_uppercase[len(self.sheet.letters) :][:1]
            others = [x for x in self.opened if self.is_second_pass(x) == is_second_pass]
            has_room = letter and len(others) < self.most_panels
            if is_wanted and has_room and not self.letter_of(model):
                self.sheet.letters[model.signature] = letter
                self.opened.append(model)


class Panel:
    """Some parts, with what they read from elsewhere and what they give back."""

    def __init__(self, picture: Picture, name: str, parts: list[Part], prefix: str = "") -> None:
        self.picture, self.name, self.prefix = picture, name, prefix
        self.output = f"{name}_output"
        self.parts = parts
        self.boxes: dict[Op, str] = {}
        for number, part in enumerate(parts):
            for place_in_part, op in enumerate(part.ops):
                is_open = part.kernel and picture.opens_kernels
                self.boxes[op] = f"{name}_{number}_{place_in_part if is_open else 0}"
        self.own = dict.fromkeys(self.boxes)
        self.is_joint = bool(picture.backward) and len({op.is_backward for op in self.own}) == 2
        self.inputs = self.choose_inputs()
        self.boxes |= {op: f"{name}_input{number}" for number, op in enumerate(self.inputs)}
        leaving = [(op, x) for op in self.own for user, x in op.uses if user not in self.own]
        self.results = [*dict.fromkeys(op for op, _ in leaving)]
        self.returned: list[Any] = [*dict.fromkeys(value for _, value in leaving)]
        self.ends = self.results
        if len({self.boxes[op] for op in self.results}) > MOST_ARROWS // 2 and len(parts) > 4:
            read = {tail for (tail, _), ops in self.arrows().items() if not self.crosses(*ops)}
            self.ends = [op for op in self.results if self.boxes[op] not in read][-MOST_ARROWS:]
        self.last_line: tuple[Location, ...] = ()
        shown = singly([*self.own]) if picture.opens_kernels else parts
        files = [line.filename for part in shown for line in part.line]
        self.filename = statistics.mode(files) if files and not picture.names_modules else ""
        """The file whose lines go by their number alone."""
        self.kernels: dict[str, str] = {}
        """The cluster of each box that comes first in a kernel."""

    def crosses(self, tail: Op, head: Op) -> bool:
        return self.is_joint and tail.is_backward != head.is_backward

    def choose_inputs(self) -> list[Op]:
        """The inputs that get boxes."""
        inputs = [*dict.fromkeys(x for op in self.own for x in op.inputs if x not in self.own)]
        if len(inputs) > MOST_ARROWS or any(part.children for part in self.parts):
            inputs = [op for op in inputs if op.node.name not in self.picture.weights]
        if len(inputs) > MOST_ARROWS:
            first = {each for op in self.parts[0].ops for each in op.inputs}
            gradients = [op for op in inputs if op.is_backward and self.is_joint]
            inputs = [*filter(first.__contains__, inputs)][: MOST_ARROWS // 2] + gradients[:1]
        return inputs

    def arrows(self) -> dict[tuple[str, str], tuple[Op, Op]]:
        pairs = ((tail, head) for head in self.own for tail in head.inputs if tail in self.boxes)
        found = {(self.boxes[tail], self.boxes[head]): (tail, head) for tail, head in pairs}
        return {(tail, head): ops for (tail, head), ops in found.items() if tail != head}

    @property
    def tops(self) -> list[str]:
        """The boxes that no arrow leads to."""
        heads = {head for _, head in self.arrows()}
        tops = [box for box in dict.fromkeys(self.boxes.values()) if box not in heads]
        return tops or [self.output]

    def draw(self, heading: list[str]) -> None:
        for is_second_pass in (False, True):
            self.picture.open(self.parts, is_second_pass)
        file = file_name(self.filename)
        if file and drawing.literal(file) not in "".join(heading):
            heading = [*heading, note(f"lines of {file}")]
        with self.picture.sheet.diagram.panel(self.name, heading) as frame:
            if self.is_joint:
                for is_backward, side in enumerate(("forward ↓", "backward ↑")):
                    with frame.panel(f"{self.name}_side{is_backward}", [note(side)]) as half:
                        self.draw_boxes(half, {bool(is_backward)})
            else:
                self.draw_boxes(frame, {False, True})
            neighbours = set(itertools.pairwise(dict.fromkeys(self.boxes.values())))
            for (tail, head), (first, second) in self.arrows().items():
                if self.crosses(first, second):
                    frame.edge(tail, head, constraint="false", **drawing.NOT_TAKEN)
                else:  # A heavy arrow is kept straight.
                    looks = {"weight": "9" if (tail, head) in neighbours else "1"}
                    if head in self.kernels:  # It ends at the frame, and spares the heading.
                        looks |= {"lhead": self.kernels[head], "minlen": "2"}
                    self.arrow(frame, tail, head, second.is_backward, **looks)

    def arrow(self, canvas: Diagram, tail: str, head: str, is_backward: bool, **looks: str) -> None:
        """Gradients flow upwards, so that each op faces the one that it differentiates."""
        if self.is_joint and is_backward:
            canvas.edge(head, tail, dir="back", **looks)
        else:
            canvas.edge(tail, head, **looks)

    def draw_boxes(self, canvas: Diagram, sides: set[bool]) -> None:
        self.last_line = ()
        for op in self.inputs:
            if op.is_backward in sides:
                rows = [code(op.node.name), note(clipped(result_type(op.node), WIDTH))]
                canvas.box(self.boxes[op], rows, drawing.GIVEN, drawing.classes_of([op]))
        parts = [part for part in self.parts if part.ops[0].is_backward in sides]
        for part in parts:
            if part.kernel and self.picture.opens_kernels:
                name, heading = self.boxes[part.ops[0]], kernel_heading(part.kernel)
                tops = [self.boxes[op] for op in part.ops if {*op.inputs}.isdisjoint(part.ops)]
                self.kernels |= dict.fromkeys(tops, f"cluster_{name}")
                with canvas.panel(name, heading, drawing.KERNEL) as cluster:
                    for each in singly(part.ops):
                        self.draw_part(cluster, each)
            else:
                self.draw_part(canvas, part)

        is_backward = sides == {True}
        output = f"{self.output}_gradients" if is_backward else self.output
        names = [argument(each) for each in self.returned if is_gradient(each) in sides]
        ends = dict.fromkeys(self.boxes[op] for op in self.ends if op.is_backward in sides)
        rows = [*map(code, wrapped(f"return {listed(names) or '()'}", WIDTH, 2))]
        style = drawing.RETURNED if parts else drawing.COMPUTED
        canvas.box(output, rows if parts else [note("no ops")], style)
        for end in ends:
            self.arrow(canvas, end, output, is_backward)
        if parts and not ends:  # It only writes. Its end still goes last.
            read = {tail for tail, _ in self.arrows()}
            boxes = [self.boxes[part.ops[-1]] for part in parts]
            last = next((box for box in boxes[::-1] if box not in read), boxes[-1])
            self.arrow(canvas, last, output, is_backward, style="dotted")

    def draw_part(self, canvas: Diagram, part: Part) -> None:
        ops, style = part.ops, drawing.FOLDED
        rows: list[Row] = []
        modules = ops[-1].modules
        if part.kind == "op" and self.picture.names_modules and modules:
            name, cls = modules[-1]
            rows.append(bold(f"{'.'.join(name.removeprefix('self.').split('.')[-2:])}: {cls}"))
        elif part.line != self.last_line:
            self.last_line = part.line
            for text in map(self.quote, part.line):
                cut = [clipped(text, WIDTH + 6)] if self.picture.is_folded else wrapped(text, 50, 2)
                rows += map(source, cut)
        if part.kind == "op":
            style, text = drawing.COMPUTED, statement_of(ops[0])
            if clipped(text, WIDTH * (1 if self.picture.is_folded else 2)) != text:
                text = f"{name_of(ops[0])}(...)"
            rows += map(code, wrapped(text, WIDTH + 6, 3))
        elif part.kernel:
            style = drawing.KERNEL
            rows += kernel_heading(part.kernel)
        elif part.kind != "line":
            letter = self.picture.letter_of(part.model)
            rows.append(bold(title_of(part, self.prefix) + (f"  ▸ {letter}" if letter else "")))
        if part.kind == "repeat" and part.model.kind == "module":
            ends = (path_of(part.children[end], self.prefix) for end in (0, -1))
            rows.append(code(f"{next(ends)} to {next(ends).rpartition('.')[2]}"))
        elif part.kind not in ("op", "repeat") and (part.kind != "module" or len(ops) <= 6):
            rows += map(code, wrapped(summary_of(ops), WIDTH, 2 - (len(ops) > 12)))
        rows += map(note, self.notes_on(part))
        opens = (f"opens-{drawing.module_class(x)}" for x in modules_around(part.model.ops)[-1:])
        canvas.box(self.boxes[ops[0]], rows, style, [*drawing.classes_of(ops), *opens], padding=1)

    def notes_on(self, part: Part) -> Iterable[str]:
        picture, ops = self.picture, part.ops
        hidden = {each for op in ops for each in op.inputs if each not in self.boxes}
        weights = sum(op.node.name in picture.weights for op in hidden)
        inside = {*ops}
        uses = ((op, *use) for op in ops[::-1] for use in op.uses if use[0] not in inside)
        passed_on = (value for op, user, value in uses if user.uses and not self.crosses(op, user))
        result = next(passed_on, ops[-1].uses[0][1] if ops[-1].uses else ops[-1].node)
        types = part.kernel.writes if part.kernel else [result_type(result)]
        facts = [clipped(each, WIDTH) for each in dict.fromkeys(types)]
        if part.kind != "op" and not part.kernel:
            facts += [counted(len(ops), "op")] if len(ops) > 6 else []
            facts += [counted(weights, "weight")] if weights else []
        if part.kind in ("op", "line", "kernel") and not self.is_joint:
            facts += ["also returned"] if inside & ({*self.results} - {*self.ends}) else []
        yield from wrapped(", ".join(filter(None, facts)), WIDTH + 12)
        nodes = [each for op in ops for each in (op.node, *filter(is_pick, op.node.users))]
        if saved := sum(picture.saved.get(node.name, 0) for node in nodes):
            yield f"■ saves {in_bytes(saved)}"
        if part.kind == "op":
            yield from wrapped(picture.remarks.get(ops[0].node.name, ""), WIDTH + 6, 2)
        elif kernels := part.kernels:
            moved = in_bytes(sum(each.bytes_moved for each in kernels))
            yield f"{counted(len(kernels), 'kernel')}, which move {moved}"

    def quote(self, line: Location) -> str:
        return drawing.numbered(line) if line.filename == self.filename else quote(line)


def is_gradient(result: Any) -> bool:
    """Of what a joint graph returns. None stands for a gradient that nobody needs."""
    return bool(result.meta.get("backward")) if isinstance(result, Node) else result is None


def kernel_heading(kernel: KernelGenerated) -> list[Row]:
    traffic = f"reads {in_bytes(kernel.bytes_read)}, writes {in_bytes(kernel.bytes_written)}"
    return [bold(kernel.name), drawing.literal(f"{kernel.target}: {traffic}")]


def result_type(node: Node) -> str:
    """Of an op with several results, that of the first one that is used."""
    return type_of(next(filter(is_pick, node.users), node))


def statement_of(op: Op) -> str:
    node = op.node
    names = [each.name for each in node.users if is_pick(each)] or [node.name]
    work = expression(node).replace(operation(node), name_of(op), 1)
    return f"{', '.join(names)} = {work}" if node.users or type_of(node) else work


def name_of(op: Op) -> str:
    """Without the overload: `aten.add`."""
    name = operation(op.node)
    return f"aten.{short_op(name)}" if name.startswith("aten.") else name


def summary_of(ops: list[Op]) -> str:
    counts = Counter(short_op(operation(op.node)) for op in ops)
    return ", ".join(f"{name}{drawing.TIMES}{n}" if n > 1 else name for name, n in counts.items())


def listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 4 else f"{names[0]} and {len(names) - 1} more"


def path_of(part: Part, prefix: str) -> str:
    """A module's name, as seen from the module `prefix`."""
    return part.module[0].removeprefix(f"{prefix or 'self'}.")


def title_of(part: Part, prefix: str) -> str:
    first = part.children[0] if part.children else part
    match part.kind:
        case "module":
            return f"{path_of(part, prefix)}: {part.module[1]}".removeprefix(": ")
        case "repeat":
            what = first.module[1] if first.kind == "module" else title_of(first, prefix)
            return f"{len(part.children)} {drawing.TIMES} {what}"
        case "stretch" if len(part.children) <= 3 and {x.kind for x in part.children} == {"module"}:
            return ", ".join(each.module[1] for each in part.children)
        case "stretch":
            return counted(len(part.children), "step")
    return clipped(summary_of(part.ops), WIDTH)
