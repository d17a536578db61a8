"""Sites: the places where compiled code can start, each with its cache of entries.

A function has one site for its start, and gains one for each way out of each graph break. A site
is keyed on the original code and a position in it, so there are never copies of copies.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from minidynamo import _runtime, settings
from minidynamo.cache import skip_rules
from minidynamo.cpython import encode
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import Instruction, Program, ResumePoint
from minidynamo.cpython.loops import Loop
from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled, Location, ResumeRecord
from minidynamo.guards.names import identifier
from minidynamo.guards.program import GuardProgram
from minidynamo.rewrite.scalar_loops import Work
from minidynamo.tracer.root import RootFrame


class AllCaches:
    def __init__(self) -> None:
        self.by_id: weakref.WeakValueDictionary[int, CodeCache] = weakref.WeakValueDictionary()
        self.lock = threading.RLock()
        """Held while compiling, and for any other change to the entries of a site."""

    def __iter__(self) -> Iterator["CodeCache"]:
        """A snapshot, since the hook adds sites from any thread."""
        return filter(None, [reference() for reference in self.by_id.valuerefs()])


all_caches = AllCaches()
_named: weakref.WeakValueDictionary[str, "CodeCache"] = weakref.WeakValueDictionary()
serials = itertools.count(1)


class BreakStub(_runtime.BreakStub):
    name: str
    location: Location
    instruction: Instruction
    exits: tuple["CodeCache", ...]
    is_loop: bool


@dataclass(frozen=True, eq=False)
class CacheEntry:
    """What the compiler remembers about one cache entry."""

    entry: _runtime.Entry
    guards: GuardProgram
    owner: weakref.ref[Any]
    """The compiler that made it."""
    requester: weakref.ref[Any]
    """The function that was being called through `compile` then."""
    family: tuple[Any, ...]
    kin: tuple[Any, ...]
    causes: tuple[str, ...]
    """What had changed, if it is a recompile."""
    serial: int
    switches: settings.Switches

    reason: str = ""
    """Why calls that fit it run uncompiled. Otherwise the fields from `rewritten` on are set."""
    is_last_resort: bool = False

    rewritten: FunctionType | None = None
    step: BreakStub | None = None
    compiled: FrameCompiled | None = None
    story: tuple[Event, ...] = ()
    """Its break, graph and kernels, for whoever begins to watch later."""
    work: Work | None = None
    """Of a function that nobody asked to compile."""

    @property
    def is_dead(self) -> bool:
        return self.owner() is None or self.guards.is_stale or bool(self.work and self.work.is_idle)


@dataclass(eq=False)
class Shared:
    """What all sites of one function have in common."""

    program: Program
    sites: dict[ResumePoint, "CodeCache"] = field(default_factory=dict)
    steps: dict[tuple[ResumePoint, Loop | None], BreakStub] = field(default_factory=dict)
    work: Work = field(default_factory=Work)
    long_loops: set[int] = field(default_factory=set)


class CodeCache(_runtime.Cache):
    shared: Shared
    point: ResumePoint
    name: str
    is_resume_point = True
    record: ResumeRecord | None = None
    namesakes = 1

    def __init__(self) -> None:
        self.versions: list[CacheEntry] = []
        self.histories: weakref.WeakKeyDictionary[Any, dict[Any, dict[str, set[Any]]]]
        self.histories = weakref.WeakKeyDictionary()
        self._resume_codes: dict[bool, CodeType] = {}
        all_caches.by_id[id(self)] = self

    @property
    def program(self) -> Program:
        return self.shared.program

    @property
    def code(self) -> CodeType:
        return self.program.code

    @property
    def location(self) -> Location:
        code, line = self.code, self.code.co_firstlineno
        if self.is_resume_point:
            line = self.program.instructions[self.point.index].line
        return Location(code.co_filename, line, code.co_name)

    @property
    def function_name(self) -> str:
        """Such as `MLP_forward`."""
        return identifier(self.code.co_qualname.rpartition("<locals>.")[2]).strip("_")

    @functools.cached_property
    def unique_name(self) -> str:
        """A name that no other living site has. A number tells it from earlier namesakes."""
        name = wanted = self.function_name
        if self.is_resume_point:
            name = wanted = f"resume_{wanted}_at_line_{self.location.line}"
        first = _named.setdefault(wanted, self)
        while _named.setdefault(name, self) is not self:
            first.namesakes += 1
            name = f"{wanted}_{first.namesakes}"
        return name

    def versions_of(self, compiler: Any) -> list[CacheEntry]:
        """The entries of one compiler. Those that can never fit again are dropped."""
        if any(each.is_dead for each in self.versions):
            self.refresh()
        return [version for version in self.versions if version.owner() is compiler]

    def drop(self, version: CacheEntry) -> None:
        self.versions.remove(version)
        self.refresh()

    def refresh(self, *added: CacheEntry) -> None:
        """Show the hook the entries that may fit: none that was compiled under other switches."""
        with all_caches.lock:
            alive = [each for each in self.versions if not each.is_dead]
            self.versions = sorted([*alive, *added], key=lambda version: version.is_last_resort)
            switches = settings.switches()
            self.entries[:] = [each.entry for each in self.versions if each.switches == switches]

    def clear(self) -> None:
        with all_caches.lock:
            self.versions, self.entries[:], self.namesakes = [], [], 1
            self.histories.clear()
            _named.pop(vars(self).pop("unique_name", ""), None)
            if "shared" in vars(self):
                for found in (self.shared.long_loops, self.shared.steps, self.shared.sites):
                    found.clear()
                self.shared.work = Work()

    def resume_code(self, throwing: bool) -> CodeType:
        """The resume function. The trampoline asks for it when the rest must run uncompiled."""
        if throwing not in self._resume_codes:
            code = encode.resume_code(self.program, self.point, throwing)
            self._resume_codes[throwing] = code
        return self._resume_codes[throwing]

    def step_at(self, point: ResumePoint, loop: Loop | None = None) -> BreakStub | None:
        """The step that runs the instruction at `point` natively, or the rest of a loop from there.

        None for a loop that cannot be a step.
        """
        steps, program = self.shared.steps, self.program
        if (point, loop) not in steps:
            made = (
                encode.loop_code(program, point, loop.body)
                if loop
                else encode.step_code(program, point)
            )
            if made is None:
                return None
            code, exits = made
            step = BreakStub(code, tuple(map(self.resume_site, exits)))
            step.instruction, step.is_loop = program.instructions[point.index], bool(loop)
            step.location = self.location._replace(line=step.instruction.line)
            namesakes = sum(each.location == step.location for each in steps.values())
            step.name = f"{'loop' if loop else 'step'}_at_line_{step.location.line}"
            step.name += f"_{namesakes + 1}" if namesakes else ""
            steps[point, loop] = step
        return steps[point, loop]

    def note_work(self, frame: RootFrame) -> None:
        self.shared.work.add(frame)
        if self.shared.work.is_idle:
            refresh_all()  # The entries at the function's start are dead now.

    def resume_site(self, point: ResumePoint) -> "CodeCache":
        if point not in self.shared.sites:
            site = CodeCache()
            site.shared, site.point = self.shared, point
            site.name = site.unique_name
            self.shared.sites[point] = site
        return self.shared.sites[point]


class Start(CodeCache):
    """The site that hangs on a code object. Most belong to libraries, and are never decoded."""

    is_resume_point = False

    def __init__(self, code: CodeType) -> None:
        super().__init__()
        self._code = weakref.ref(code)
        self.name = code.co_name
        self.is_library = skip_rules.is_written_by_a_library(code) or encode.is_generated(code)
        self.is_off_limits = skip_rules.is_off_limits(code.co_filename)

    @property
    def code(self) -> CodeType:
        code = self._code()
        assert code
        return code

    @functools.cached_property
    def shared(self) -> Shared:  # type: ignore[override]
        return Shared(decode(self.code))

    @functools.cached_property
    def point(self) -> ResumePoint:  # type: ignore[override]
        return ResumePoint(0, self.program.parameters)


def refresh_all() -> None:
    for site in all_caches:
        if site.versions:
            site.refresh()


_runtime.set_cache_factory(Start)
settings.on_switch.append(refresh_all)
