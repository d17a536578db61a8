"""Draw each cache entry's guards as the tree of the objects that they look at."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled, GuardFailure, Recompiled
from minidynamo.views import drawing, folding
from minidynamo.views.diagrams.frames import shown_entries
from minidynamo.views.drawing import (
    Diagram,
    Row,
    add_box,
    bold,
    code,
    label,
    literal,
    note,
    wrapped,
)
from minidynamo.views.entries import counted, of_kind, place, title
from minidynamo.views.folding import Shown

MEANINGS = {
    drawing.COMPUTED: "cache entry",
    drawing.GIVEN: "an object and its guards",
    drawing.FOLDED: "folded guards",
    drawing.STOPPED: "failed guard",
}


def draw_guards(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("guards", "LR")
    diagram.attr(nodesep="0.1", ranksep="0.8", ordering="out", splines="false")
    diagram.edge_attr.update(tailport="e", headport="w")
    trees = [Tree(frame, f"entry{n}", fold) for n, (frame, _) in enumerate(shown_entries(record))]

    # With all boxes of a column as wide as each other, no arrow runs through one.
    widths: dict[int, int] = defaultdict(int)
    for tree in trees:
        for depth, texts in tree.texts():
            widths[depth] = max(widths[depth], drawing.width_of(texts))
    for tree in reversed(trees):  # Graphviz stacks them from the bottom up.
        tree.draw(diagram, widths)
        for event in of_kind(record, Recompiled):
            if (event.site, event.nearest_entry) == (tree.frame.site, tree.frame.entry):
                tree.mark(diagram, event.failures)
    return diagram.finish(MEANINGS)


def by_object(shown: list[Shown]) -> dict[tuple[str, ...], list[Shown]]:
    """Under each object's path, the guards on it and on its leaves, such as a layer's weights."""
    paths = [each.path for each in shown]
    below = Counter(path[:end] for path in paths for end in range(1, len(path)))
    objects: dict[tuple[str, ...], list[Shown]] = {}
    for home, each in zip(paths, shown, strict=True):
        while len(home) > 1 and below[home] < 2:
            home = home[:-1]
        for end in range(1, len(home) + 1):
            objects.setdefault(home[:end], [])
        objects[home].append(each)
    return objects


def rows_of(guards: list[Shown]) -> list[str]:
    return [row for each in guards for row in wrapped(each.text, 92)]


def places_of(guards: list[Shown]) -> str:
    return ", ".join([*dict.fromkeys(place(each.location) for each in guards)][:3])


class Tree:
    def __init__(self, frame: FrameCompiled, root: str, fold: bool) -> None:
        self.frame, self.root = frame, root
        shown, folded = folding.fold(frame.guards)
        if not fold:
            shown, folded = [folding.in_short(guard, {}) for guard in frame.guards], Counter()
        self.objects, self.folded = by_object(shown), list(folding.summaries(folded))
        self.boxes = {path: f"{root}.{n}" for n, path in enumerate(self.objects)} | {(): root}
        self.marked: set[GuardFailure] = set()

    def texts(self) -> list[tuple[int, list[str]]]:
        """The column of each box, and what is written in it."""
        return [(1, self.folded)] + [
            (len(path), [f"{path[-1]}     {places_of(guards)}", *rows_of(guards)])
            for path, guards in self.objects.items()
        ]

    def draw(self, diagram: Diagram, widths: dict[int, int]) -> None:
        rows: list[Row] = [*map(bold, title(self.frame).replace(" (", "\n(").splitlines())]
        rows.append(note(counted(len(self.frame.guards), "guard")))
        add_box(diagram, self.root, label(rows), drawing.COMPUTED, [self.frame.location])
        for path, guards in self.objects.items():
            rows = [(bold(path[-1]), note(places_of(guards)))]
            rows += (code(row, size=10) for row in rows_of(guards))
            table = label(rows, "left", width=widths[len(path)])
            add_box(diagram, self.boxes[path], table, drawing.GIVEN, (x.location for x in guards))
            diagram.edge(self.boxes[path[:-1]], self.boxes[path])
        if self.folded:
            table = label(map(note, self.folded), "left", width=widths[1])
            add_box(diagram, f"{self.root}.folded", table, drawing.FOLDED)
            diagram.edge(self.root, f"{self.root}.folded")

    def mark(self, diagram: Diagram, failures: Sequence[GuardFailure]) -> None:
        lines = ((path, line) for path, lines in self.objects.items() for line in lines)
        homes = {guard: path for path, line in lines for guard in line.guards}
        for failure in failures:
            if failure.guard in self.frame.guards and failure not in self.marked:
                self.marked.add(failure)
                box = f"{self.root}.failure{len(self.marked)}"
                rows = [code(folding.shorten(failure.subject)), literal(f"was {failure.old}")]
                rows.append(bold(f"is now {failure.new}"))
                add_box(diagram, box, label(rows), drawing.STOPPED, [failure.guard.location])
                home = self.boxes[homes[failure.guard]] if failure.guard in homes else None
                diagram.edge(home or f"{self.root}.folded", box, penwidth="2")
