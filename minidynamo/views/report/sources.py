"""The source that the report shows. Each line has a number, by which all else refers to it."""

import linecache
import os
from collections.abc import Iterable
from typing import Any

from minidynamo.events.tracing import Location, parse_stack
from minidynamo.views.drawing import line_class
from minidynamo.views.entries import is_ours
from minidynamo.views.records import lines_around


class Sources:
    def __init__(self, shows_paths: bool) -> None:
        self.shows_paths = shows_paths
        self.files: dict[str, dict[int, int]] = {}
        """For each file, the report's number for each of its lines that is needed."""
        self.count = 0
        self.traces: dict[str | None, list[int]] = {}
        self.linked: set[str] = set()
        """The files that guards, nodes or breaks point to. The rest were only stepped through."""

    def line(self, location: Location) -> int:
        lines = self.files.setdefault(location.filename, {})
        if location.line not in lines:
            lines[location.line] = self.count
            self.count += 1
        return lines[location.line]

    def link(self, stack: Iterable[Location]) -> list[int]:
        """The lines that something comes from, with the innermost last."""
        locations = [each for each in stack if not is_ours(each)]
        self.linked.update(each.filename for each in locations)
        return [self.line(each) for each in locations]

    def link_trace(self, stack_trace: str | None) -> list[int]:
        """`link` for a node's stack, which the nodes of every layer of a model share."""
        if stack_trace not in self.traces:
            self.traces[stack_trace] = self.link(parse_stack(stack_trace))
        return self.traces[stack_trace]

    def as_data(self) -> list[dict[str, Any]]:
        return [self.file_as_data(filename) for filename in self.files]

    def file_as_data(self, filename: str) -> dict[str, Any]:
        """The whole of each function that has a needed line, and nothing else of the file."""
        texts, needed = linecache.getlines(filename), self.files[filename]
        shown = {each for number in needed for each in lines_around(filename, number)}
        lines = []
        for number in sorted(shown):
            location = Location(filename, number, "")
            has_text = 0 < number <= len(texts)
            line = {"number": number, "text": texts[number - 1].rstrip() if has_text else None}
            if number in needed:
                line["svgClass"] = line_class(location)
            lines.append(line | {"id": self.line(location)})
        name, is_linked = os.path.basename(filename), filename in self.linked
        path = filename if self.shows_paths else name
        return {"name": name, "path": path, "isLinked": is_linked, "lines": lines}
