"""Sites: the places where compiled code can start, each with its cache of entries.

A function has one site for its start, and gains one for each way out of each graph break. A site
is keyed on the original code and a position in it, so there are never copies of copies.
"""

import functools
import weakref
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from minidynamo import _runtime, libraries
from minidynamo.cpython import encode
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import Program, ResumePoint
from minidynamo.events.tracing import Location
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import identifier

all_sites: weakref.WeakSet["Site"] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class Version:
    """What the compiler remembers about one cache entry."""

    entry: _runtime.Entry
    guards: GuardProgram
    owner: weakref.ref[Any]
    """The compiler that made it."""
    family: tuple[int, ...]
    kin: tuple[int, ...]
    causes: tuple[str, ...]
    """What had changed, if it is a recompile."""
    is_compiled: bool
    has_graph: bool = False
    is_last_resort: bool = False


@dataclass(eq=False)
class Shared:
    """What all sites of one function have in common."""

    program: Program
    sites: dict[ResumePoint, "Site"] = field(default_factory=dict)
    steps: dict[ResumePoint, _runtime.Step] = field(default_factory=dict)
    long_loops: set[int] = field(default_factory=set)


class Site(_runtime.Cache):
    shared: Shared
    point: ResumePoint
    name: str
    is_resume_point = True

    def __init__(self) -> None:
        self.versions: list[Version] = []
        self.histories: weakref.WeakKeyDictionary[Any, dict[Any, dict[str, set[Any]]]]
        self.histories = weakref.WeakKeyDictionary()
        self._resume_codes: dict[bool, CodeType] = {}
        all_sites.add(self)

    @property
    def program(self) -> Program:
        return self.shared.program

    @property
    def location(self) -> Location:
        code, instructions = self.program.code, self.program.instructions
        line = instructions[self.point.index].line if self.is_resume_point else code.co_firstlineno
        return Location(code.co_filename, line, code.co_name)

    def set_versions(self, versions: list[Version]) -> None:
        self.versions = sorted(versions, key=lambda version: version.is_last_resort)
        self.entries[:] = [version.entry for version in self.versions]

    def clear(self) -> None:
        self.set_versions([])
        self.histories.clear()
        if "shared" in vars(self):
            self.shared.long_loops.clear()

    def resume_code(self, throwing: bool) -> CodeType:
        """The resume function. Only the trampoline asks, when the rest must run uncompiled."""
        if throwing not in self._resume_codes:
            code = encode.resume_code(self.program, self.point, throwing)
            self._resume_codes[throwing] = code
        return self._resume_codes[throwing]

    def step_at(self, point: ResumePoint) -> _runtime.Step:
        """The step that runs the instruction at `point` natively."""
        if point not in self.shared.steps:
            code, exits = encode.step_code(self.program, point)
            self.shared.steps[point] = _runtime.Step(code, tuple(map(self.resume_site, exits)))
        return self.shared.steps[point]

    def resume_site(self, point: ResumePoint) -> "Site":
        sites = self.shared.sites
        if point not in sites:
            site = sites[point] = Site()
            site.shared, site.point = self.shared, point
            function = identifier(self.program.code.co_name)
            site.name = f"resume_{function}_at_line_{site.location.line}"
            if namesakes := sum(each.location == site.location for each in sites.values()) - 1:
                site.name += f"_{namesakes + 1}"
        return sites[point]


class Start(Site):
    """The site that hangs on a code object. Most belong to libraries, and are never decoded."""

    is_resume_point = False

    def __init__(self, code: CodeType) -> None:
        super().__init__()
        self._code = weakref.ref(code)
        self.name = code.co_name
        self.is_library = libraries.is_library(code.co_filename) or encode.is_generated(code)
        self.is_off_limits = libraries.is_off_limits(code.co_filename)

    @functools.cached_property
    def shared(self) -> Shared:  # type: ignore[override]
        code = self._code()
        assert code
        return Shared(decode(code))

    @functools.cached_property
    def point(self) -> ResumePoint:  # type: ignore[override]
        return ResumePoint(0, self.program.parameters)


_runtime.set_cache_factory(Start)
