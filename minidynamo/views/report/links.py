"""What links the parts of the page: lines of source, modules, and the origins of rows.

A line goes by its key, such as "model.py:40", and a module by its path.
"""

import functools
import itertools
import linecache
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from minidynamo.events.tracing import Location
from minidynamo.views import folding
from minidynamo.views.drawing import line_class, module_class
from minidynamo.views.entries import is_ours
from minidynamo.views.records import lines_around
from minidynamo.views.step_recording import Running, TracedInstruction

Data = dict[str, Any]


class Table(dict[Any, int]):
    """Numbers each distinct value. `list(table)` gives the values in that order."""

    def __missing__(self, value: Hashable) -> int:
        return self.setdefault(value, len(self))


def row(text: str, origins: Sequence[int] = (), **more: Any) -> Data:
    return {"text": text} | {key: it for key, it in {"from": origins, **more}.items() if it}


def named(path: str) -> str:
    return folding.shorten(path).removeprefix("self.")


@functools.lru_cache(maxsize=1024)  # Thousands of steps run in the same modules.
def paths_in(running: Running) -> tuple[str, ...]:
    return tuple(named(path) for path, _ in running if path)


def modules_of(steps: Iterable[TracedInstruction]) -> list[Data]:
    """Each module that was called, after its first caller."""
    modules: dict[str, Data] = {}
    for running in dict.fromkeys(step.modules for step in steps):
        caller = None
        for path, cls in ((named(path), cls) for path, cls in running if path):
            new: Data = {"path": path, "parent": caller, "svgClass": module_class(path)}
            classes, caller = modules.setdefault(path, new | {"classes": []})["classes"], path
            if cls not in classes:  # `self` may be of another class in each frame.
                classes.append(cls)
    return [*modules.values()]


class Links:
    def __init__(self) -> None:
        self.origins = Table()
        self.files: dict[str, tuple[str, set[int]]] = {}
        """For each path, a name that no other file has, and the lines that the page needs."""

    def line(self, location: Location) -> str:
        if location.filename not in self.files:
            name = os.path.basename(location.filename)
            twins = sum(os.path.basename(each) == name for each in self.files)
            self.files[location.filename] = f"{name} ({twins + 1})" if twins else name, set()
        name, needed = self.files[location.filename]
        needed.add(location.line)
        return f"{name}:{location.line}"

    def lines(self, stack: Iterable[Location]) -> list[str]:
        return [self.line(each) for each in stack if not is_ours(each)]

    def origin(
        self, stack: Sequence[Location], modules: Iterable[str], step: TracedInstruction | None
    ) -> int:
        """Its lines, innermost first, the modules that it is in, and the step that made it."""
        lines, call = self.lines(reversed(stack)), step
        while lines and call:  # The stack leaves out the calls in libraries.
            lines += self.lines([call.location])
            call = call.caller
        return self.origins[(*dict.fromkeys(lines),), (*modules,), step and step.number]

    def source(self, path: str, shows_path: bool) -> Iterator[Data]:
        """A section for each function that has a needed line, and nothing else of the file."""
        name, needed = self.files[path]
        numbers = sorted({number for line in needed for number in lines_around(path, line)})
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            lines = [Location(path, number, "") for _, number in run]
            heading = {"heading": name, "note": os.path.dirname(path) if shows_path else ""}
            looks = {"isWhole": True, "isHidden": is_ours(lines[0])}
            yield heading | looks | {"rows": [*self.source_rows(lines)]}

    def source_rows(self, lines: list[Location]) -> Iterator[Data]:
        in_docstring = False
        for at in lines:
            text = linecache.getline(at.filename, at.line)
            kind = "faint" if not text else "string" if in_docstring else ""
            in_docstring ^= text.count('"""') % 2 == 1
            text = text.rstrip() if text else "(Python keeps no source for this line)"
            yield row(text, kind=kind, line=self.line(at), number=at.line, svgClass=line_class(at))
