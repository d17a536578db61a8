"""The tree of the modules that were called, by which the page filters its rows and diagrams."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from minidynamo.views import folding
from minidynamo.views.drawing import module_class
from minidynamo.views.report.sources import Table
from minidynamo.views.step_recording import Running


def named(path: str) -> str:
    return folding.shorten(path).removeprefix("self.")


class Modules:
    def __init__(self, stacks: Iterable[Running]) -> None:
        self.ids = Table()
        self.classes: dict[str, dict[str, None]] = defaultdict(dict)
        """`self` may be of another class in each frame."""
        self.children: dict[str | None, list[str]] = defaultdict(list)
        for stack in dict.fromkeys(stacks):
            caller = None
            for path, cls in ((named(path), cls) for path, cls in stack if path):
                if path not in self.ids:
                    self.ids[path] = len(self.ids)
                    self.children[caller].append(path)
                self.classes[path][cls], caller = None, path

    def among(self, stack: Running) -> tuple[int, ...]:
        return self.on_path(path for path, _ in stack)

    def on_path(self, steps: Iterable[str]) -> tuple[int, ...]:
        """Those that lie on the way to a guarded object."""
        return tuple(self.ids[path] for path in map(named, steps) if path in self.ids)

    def as_data(self, parent: str | None = None) -> Iterator[dict[str, Any]]:
        """Each module, followed by those that it calls."""
        for path in self.children[parent]:
            inner, classes = [*self.as_data(path)], ", ".join(self.classes[path])
            names = {"path": path, "classes": classes, "svgClass": module_class(path)}
            yield names | {"id": self.ids[path], "parent": parent, "size": 1 + len(inner)}
            yield from inner
