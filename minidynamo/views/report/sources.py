"""The source that the report shows. Each line has a number, by which all else refers to it."""

import linecache
import os
from collections.abc import Hashable, Iterable
from typing import Any

from minidynamo.events.tracing import Location
from minidynamo.views.drawing import line_class
from minidynamo.views.entries import is_ours
from minidynamo.views.records import lines_around


class Table(dict[Any, int]):
    """Numbers each distinct value. `list(table)` gives the values in that order."""

    def __missing__(self, value: Hashable) -> int:
        return self.setdefault(value, len(self))


class Sources:
    def __init__(self, shows_paths: bool) -> None:
        self.shows_paths, self.numbers = shows_paths, Table()
        self.linked: set[str] = set()
        """The files that guards, nodes or breaks point to. The rest were only stepped through."""

    def line(self, location: Location) -> int:
        return self.numbers[location.filename, location.line]

    def link(self, stack: Iterable[Location]) -> list[int]:
        """The lines that something comes from, with the innermost last."""
        locations = [each for each in stack if not is_ours(each)]
        self.linked.update(each.filename for each in locations)
        return [self.line(each) for each in locations]

    def as_data(self) -> list[dict[str, Any]]:
        return [self.file_as_data(each) for each in dict.fromkeys(name for name, _ in self.numbers)]

    def file_as_data(self, filename: str) -> dict[str, Any]:
        """The whole of each function that has a needed line, and nothing else of the file."""
        needed = [number for name, number in self.numbers if name == filename]
        spans = sorted({lines_around(filename, line) for line in needed}, key=len, reverse=True)
        firsts, lines = {number: span.start for span in spans for number in span}, []
        for number, first in sorted(firsts.items()):
            location, text = Location(filename, number, ""), linecache.getline(filename, number)
            line = {"number": number, "first": first, "text": text.rstrip() if text else None}
            lines.append(line | {"id": self.line(location), "svgClass": line_class(location)})
        name, is_linked = os.path.basename(filename), filename in self.linked
        path = filename if self.shows_paths else name
        return {"name": name, "path": path, "isLinked": is_linked, "lines": lines}
