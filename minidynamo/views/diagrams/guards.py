"""Draw each cache entry's guards as the tree of the objects that they look at."""

import math
from collections import Counter
from collections.abc import Sequence

from minidynamo.events.tracing import GuardFailure, Recompiled
from minidynamo.views import drawing, folding
from minidynamo.views.diagrams.frames import shown_entries
from minidynamo.views.drawing import Diagram, Row, bold, clipped, code, literal, note, wrapped
from minidynamo.views.entries import Entry, Record, counted, place, title
from minidynamo.views.focus import Focus
from minidynamo.views.folding import Shown
from minidynamo.views.guard_records import GuardKind, GuardRecord

MOST_GUARDS_IN_FULL = 40
MEANINGS = {
    drawing.COMPUTED: "cache entry",
    drawing.GIVEN: "an object and its guards",
    drawing.FOLDED: "folded guards",
    drawing.STOPPED: "failed guard",
}


def draw_guards(record: Record, fold: bool) -> Diagram:
    diagram = Diagram.blank("guards", "LR", nodesep="0.1", ranksep="0.4")
    diagram.graph_attr.update(ordering="out")
    diagram.edge_attr.update(tailport="e", headport="w")
    # Entries of one place go side by side. Where one failed, even a lent frame is of interest.
    recompiles = record.of_kind(Recompiled)
    caches = [x.frame.cache for x in shown_entries(record, fold)] + [x.cache for x in recompiles]
    focus = Focus.of(record)
    trees = [Tree(entry, fold, focus) for entry in record.entries() if entry.frame.cache in caches]
    trees = [tree for tree in trees if tree.guards or not focus.paths]
    trees.sort(key=lambda tree: caches.index(tree.frame.cache))
    rows = math.ceil(len(trees) / (1 if len(trees) <= 5 else 2)) or 1
    for tree in [*reversed(trees[:rows]), *reversed(trees[rows:])]:
        with diagram.subgraph(name=f"tree_{tree.root}") as canvas:
            tree.draw(canvas)
            for event in recompiles:
                if (event.cache, event.nearest_entry) == (tree.frame.cache, tree.frame.entry):
                    tree.mark(canvas, event.failures)
    remarks = ["(+3): three more guards"] if any(tree.is_crowded for tree in trees) else []
    return diagram.finish(MEANINGS, *remarks, abreast=rows)


def by_object(shown: list[Shown], focus: Focus) -> dict[tuple[str, ...], list[Shown]]:
    """Under each object's path, the guards on it and on its leaves, such as a layer's weights."""
    paths = [from_focus(each.path, focus) for each in shown]
    below = Counter(path[:end] for path in paths for end in range(1, len(path)))
    objects: dict[tuple[str, ...], list[Shown]] = {}
    for home, each in zip(paths, shown, strict=True):
        while len(home) > 1 and below[home] < 2:
            home = home[:-1]
        for end in range(1, len(home) + 1):
            objects.setdefault(home[:end], [])
        objects[home].append(each)
    return objects


def from_focus(path: tuple[str, ...], focus: Focus) -> tuple[str, ...]:
    return next((path[start:] for start, step in enumerate(path) if step in focus.paths), path)


def is_class_of(line: Shown, path: tuple[str, ...]) -> bool:
    return line.path[-1] == path[-1] and all(each.kind is GuardKind.TYPE for each in line.guards)


def is_inside(guard: GuardRecord, focus: Focus) -> bool:
    """Whether it is on the module that was asked for, or on something that this holds."""
    return not focus.paths or any(folding.shorten(step) in focus.paths for step in guard.path)


class Tree:
    def __init__(self, entry: Entry, fold: bool, focus: Focus) -> None:
        self.frame, self.root = frame, root = entry.frame, entry.name
        self.guards = [guard for guard in frame.guards if is_inside(guard, focus)]
        shown, folded = folding.fold(self.guards)
        if not fold:
            shown, folded = [folding.in_short(guard, {}) for guard in self.guards], Counter()
        self.objects, self.folded = by_object(shown, focus), list(folding.summaries(folded))
        self.boxes = {path: f"{root}.{n}" for n, path in enumerate(self.objects)} | {(): root}
        self.is_crowded = fold and len(shown) > MOST_GUARDS_IN_FULL
        if self.is_crowded:
            self.folded = [row for each in self.folded for row in wrapped(each, 40)]
        self.is_focused = bool(focus.paths)
        self.marked: set[GuardFailure] = set()

    def heading(self, path: tuple[str, ...]) -> str:
        """An object's name as seen from its owner, and its class."""
        name = path[-1].removeprefix(path[-2]) if len(path) > 1 else path[-1]
        classes = (x.guards[0].expected for x in self.objects[path] if is_class_of(x, path))
        return ": ".join([name, *classes])

    def rows(self, path: tuple[str, ...]) -> list[str]:
        lines = [each for each in self.objects[path] if not is_class_of(each, path)]
        if not self.is_crowded:
            texts = [each.text.removeprefix(f"{path[-1]}: ") for each in lines]
            if len(path) > 2 or self.is_focused:  # The boxes above it spell the path.
                texts = [each.replace(f"{path[-1]}.", ".") for each in texts]
            return [row for each in texts for row in wrapped(each, 80)]
        texts = [each.brief.replace(f"{path[-1]}.", ".") for each in lines]
        texts.sort(key=lambda text: ": " not in text)  # Tensors first.
        rows = [clipped(each, 38) for each in texts[:2]]
        return [*rows[:-1], f"{rows[-1]} (+{len(texts) - 2})"] if texts[2:] else rows

    def draw(self, diagram: Diagram) -> None:
        rows: list[Row] = [*map(bold, title(self.frame).replace(" (", "\n(").splitlines())]
        rows.append(note(counted(len(self.guards), "guard")))
        diagram.box(self.root, rows, drawing.COMPUTED, [self.frame.location])
        for path, guards in self.objects.items():
            heading, lines = bold(self.heading(path)), [each.location for each in guards]
            places = ", ".join([*dict.fromkeys(map(place, lines))][:2])
            rows = [heading if self.is_crowded else (heading, note(f"  {places}"))]
            rows += (code(row, size=10) for row in self.rows(path))
            diagram.box(self.boxes[path], rows, drawing.GIVEN, lines, align="left", padding=1)
            diagram.edge(self.boxes[path[:-1]], self.boxes[path])
        if self.folded:
            diagram.box(f"{self.root}.folded", map(note, self.folded), drawing.FOLDED, align="left")
            diagram.edge(self.root, f"{self.root}.folded")

    def mark(self, diagram: Diagram, failures: Sequence[GuardFailure]) -> None:
        lines = ((path, line) for path, lines in self.objects.items() for line in lines)
        homes = {guard: path for path, line in lines for guard in line.guards}
        for failure in failures:
            if failure.guard in self.guards and failure not in self.marked:
                self.marked.add(failure)
                box = f"{self.root}.failure{len(self.marked)}"
                rows = [code(folding.shorten(failure.subject)), literal(f"was {failure.old}")]
                rows.append(bold(f"is now {failure.new}"))
                diagram.box(box, rows, drawing.STOPPED, [failure.guard.location])
                home = self.boxes[homes[failure.guard]] if failure.guard in homes else None
                diagram.edge(home or f"{self.root}.folded", box, penwidth="2")
