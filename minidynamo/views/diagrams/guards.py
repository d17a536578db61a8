"""Draw each cache entry's guards as the tree of the objects that they look at."""

import math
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
    clipped,
    code,
    label,
    literal,
    note,
    wrapped,
)
from minidynamo.views.entries import counted, of_kind, place, title
from minidynamo.views.folding import Shown
from minidynamo.views.guard_records import GuardKind

MOST_GUARDS_IN_FULL = 40
MEANINGS = {
    drawing.COMPUTED: "cache entry",
    drawing.GIVEN: "an object and its guards",
    drawing.FOLDED: "folded guards",
    drawing.STOPPED: "failed guard",
}


def draw_guards(record: Sequence[Event], fold: bool) -> Diagram:
    diagram = Diagram.blank("guards", "LR")
    diagram.graph_attr.update(nodesep="0.1", ranksep="0.4", ordering="out", splines="false")
    diagram.edge_attr.update(tailport="e", headport="w")
    # Entries of one place go side by side. Where one failed, even a lent frame is of interest.
    frames, recompiles = of_kind(record, FrameCompiled), of_kind(record, Recompiled)
    caches = [x.cache for x, _ in shown_entries(record, fold)] + [x.cache for x in recompiles]
    frames = sorted((x for x in frames if x.cache in caches), key=lambda x: caches.index(x.cache))
    trees = [Tree(frame, f"entry{number}", fold) for number, frame in enumerate(frames)]
    rows = math.ceil(len(trees) / (1 if len(trees) <= 5 else 2)) or 1
    for tree in [*reversed(trees[:rows]), *reversed(trees[rows:])]:
        with diagram.subgraph(name=f"tree_{tree.root}") as canvas:
            tree.draw(canvas)
            for event in recompiles:
                if (event.cache, event.nearest_entry) == (tree.frame.cache, tree.frame.entry):
                    tree.mark(canvas, event.failures)
    diagram.tile(rows)
    remarks = ["(+3): three more guards"] * any(tree.is_crowded for tree in trees)
    return diagram.finish(MEANINGS, *remarks)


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


def is_class_of(line: Shown, path: tuple[str, ...]) -> bool:
    return line.path == path and all(each.kind is GuardKind.TYPE for each in line.guards)


class Tree:
    def __init__(self, frame: FrameCompiled, root: str, fold: bool) -> None:
        self.frame, self.root = frame, root
        shown, folded = folding.fold(frame.guards)
        if not fold:
            shown, folded = [folding.in_short(guard, {}) for guard in frame.guards], Counter()
        self.objects, self.folded = by_object(shown), list(folding.summaries(folded))
        self.boxes = {path: f"{root}.{n}" for n, path in enumerate(self.objects)} | {(): root}
        self.is_crowded = fold and len(shown) > MOST_GUARDS_IN_FULL
        if self.is_crowded:
            self.folded = [row for each in self.folded for row in wrapped(each, 40)]
        self.marked: set[GuardFailure] = set()

    def widths(self) -> dict[int, int]:
        """With all boxes of a column as wide as each other, no arrow runs through one."""
        columns = defaultdict(list, {1: [*self.folded]})
        for path in self.objects:
            columns[len(path)] += [f"{self.heading(path)}   {self.places(path)}", *self.rows(path)]
        return {depth: drawing.width_of(texts) for depth, texts in columns.items()}

    def heading(self, path: tuple[str, ...]) -> str:
        """An object's name as seen from its owner, and its class."""
        name = path[-1].removeprefix(path[-2]) if len(path) > 1 else path[-1]
        classes = (x.guards[0].expected for x in self.objects[path] if is_class_of(x, path))
        return ": ".join([name, *classes])

    def places(self, path: tuple[str, ...]) -> str:
        places = dict.fromkeys(place(each.location) for each in self.objects[path])
        return "" if self.is_crowded else ", ".join([*places][:2])

    def rows(self, path: tuple[str, ...]) -> list[str]:
        lines = [each for each in self.objects[path] if not is_class_of(each, path)]
        if not self.is_crowded:
            texts = [each.text.removeprefix(f"{path[-1]}: ") for each in lines]
            return [row for each in texts for row in wrapped(each, 80)]
        texts = [each.brief.replace(f"{path[-1]}.", ".") for each in lines]
        texts.sort(key=lambda text: ": " not in text)  # Tensors first.
        rows = [clipped(each, 38) for each in texts[:2]]
        return [*rows[:-1], f"{rows[-1]} (+{len(texts) - 2})"] if texts[2:] else rows

    def draw(self, diagram: Diagram) -> None:
        widths = self.widths()
        rows: list[Row] = [*map(bold, title(self.frame).replace(" (", "\n(").splitlines())]
        rows.append(note(counted(len(self.frame.guards), "guard")))
        add_box(diagram, self.root, label(rows), drawing.COMPUTED, [self.frame.location])
        for path, guards in self.objects.items():
            heading = bold(self.heading(path))
            rows = [heading if self.is_crowded else (heading, note(self.places(path)))]
            rows += (code(row, size=10) for row in self.rows(path))
            table = label(rows, "left", widths[len(path)], padding=1)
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
