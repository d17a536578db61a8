"""A cache of entries for each place where compiled code can start (Dynamo: `extra_state.cpp`).

A function has one cache for its start, and gains one for each way out of each graph break. A cache
is keyed on the original code and a position in it, so there are never copies of copies.
"""

import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from minidynamo import _runtime, settings
from minidynamo.cache import skip_rules
from minidynamo.cpython import encode, generated
from minidynamo.cpython.decode import decode
from minidynamo.cpython.generated import identifier
from minidynamo.cpython.instructions import Instruction, Program, ResumePoint
from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled, GuardFailure, Location
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import ClosureCell, Field, Function, Source
from minidynamo.tensors import torch_private


class WeakId:
    """Like `id()`, but never equal to that of a later object at the same address."""

    def __init__(self, real: Any) -> None:
        self.target, self.address = weakref.ref(real), id(real)

    def __eq__(self, other: Any) -> bool:
        return self.target() is other.target() is not None

    def __hash__(self) -> int:
        return self.address


Key = tuple[WeakId, ...]


def has_died(key: Key) -> bool:
    return any(each.target() is None for each in key)


class Callers(NamedTuple):
    """The modules, closures and code of wrapped functions on whose behalf a frame runs.

    Every `nn.Module` runs `Module.__call__`, and every function under one decorator its wrapper.
    If they shared one recompile limit, the ninth model in a process would never be compiled.
    """

    members: Sequence[tuple[Any, Source]] = ()
    recompile_key: Key = ()
    """Each key has a recompile limit of its own."""
    dynamic_key: Key = ()
    """The same for modules of one class: a number that differs among them becomes dynamic."""


def callers_of(function: Any, inputs: list[tuple[Any, Source]], is_root: bool) -> Callers:
    """`is_root` says that the function is the one that was handed to `compile`."""
    cells = enumerate(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = [(cell, ClosureCell(Function(), index, name)) for index, (name, cell) in cells]
    found: list[tuple[Any, Source]] = []
    for real, source in [*inputs, *closure]:
        is_enclosed = isinstance(source, ClosureCell)
        if type(real) is CellType:
            real, source = contents_of(real), Field(source, "cell_contents")
        if type(real) is MethodType and is_enclosed:
            real, source = real.__self__, Field(source, "__self__")
        if issubclass(type(real), torch.nn.Module):
            found.append((real, source))
        elif type(real) is FunctionType and is_enclosed:
            found.append((real.__code__, Field(source, "__code__")))
    has_state = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    if is_root and has_state and all(type(real) is CodeType for real, _ in found):
        found.append((function, Function()))
    kinds = (real if type(real) is CodeType else type(real) for real, _ in found)
    return Callers(found, tuple(WeakId(real) for real, _ in found), tuple(map(WeakId, kinds)))


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class BreakStub(_runtime.BreakStub):
    """Runs the one instruction at a graph break natively, or the rest of a loop from there."""

    name: str
    location: Location
    instruction: Instruction
    exits: tuple["CodeCache", ...]
    is_loop: bool


@dataclass(frozen=True, eq=False)
class CacheEntry:
    native: _runtime.Entry
    """What the hook runs: the guards, and then the rewritten frame."""
    guards: GuardProgram
    rewritten: FunctionType | None
    compiler: weakref.ref[Any]
    requester: weakref.ref[Any]
    """The function that was being called through `compile` when the entry was made."""
    recompile_key: Key
    dynamic_key: Key
    causes: tuple[str, ...]
    """What had changed, if it is a recompile."""
    serial: int
    switches: settings.Switches
    unrequested: "Shared | None"
    """Of a function that nobody asked to compile."""
    compile_events: tuple[Event, ...]
    """Its graph and kernels, for whoever begins to watch later."""
    compiled: FrameCompiled | None = None
    stub: BreakStub | None = None
    reason: str = ""
    """Why the calls that fit it run uncompiled, if it has no rewritten frame."""
    is_last_resort: bool = False

    @property
    def is_dead(self) -> bool:
        is_idle = self.unrequested is not None and self.unrequested.is_idle
        return not self.compiler() or self.guards.is_stale or is_idle

    def diagnose(self, function: FunctionType, values: tuple[Any, ...]) -> dict[int, Any]:
        """Try all the guards on a call, even those behind the one on torch's modes."""
        with torch_private.without_torch_function():
            return self.native.diagnose(function, values)

    def failures(self, report: dict[int, Any]) -> tuple[GuardFailure, ...]:
        with torch_private.without_torch_function():
            return tuple(self.guards.failures(report))


@dataclass(eq=False)
class Shared:
    """What all caches of one function have in common."""

    program: Program
    resume_caches: dict[ResumePoint, "CodeCache"] = field(default_factory=dict)
    stubs: dict[Any, BreakStub] = field(default_factory=dict)
    work: Any = None
    """What a plug-in has seen the segments do. It may find them not worth their breaks: idle."""
    is_idle: bool = False


class CodeCache(_runtime.Cache):
    """The cache of a resume point. The hook sees only `entries`, a list of native entries."""

    shared: Shared
    point: ResumePoint
    name: str
    is_resume_point = True
    namesakes = 1

    def __init__(self) -> None:
        self.all_entries: list[CacheEntry] = []
        self.histories: weakref.WeakKeyDictionary[Any, dict[Key, dict[str, set[Any]]]]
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

    @functools.cached_property
    def unique_name(self) -> str:
        """Such as `MLP_forward`. A number tells it from the living caches that had it first."""
        name = wanted = identifier(self.code.co_qualname.rpartition("<locals>.")[2]).strip("_")
        if self.is_resume_point:
            name = wanted = f"resume_{wanted}_at_line_{self.location.line}"
        first = _named.setdefault(wanted, self)
        while _named.setdefault(name, self) is not self:
            first.namesakes += 1
            name = f"{wanted}_{first.namesakes}"
        return name

    def entries_of(self, compiler: Any) -> list[CacheEntry]:
        """The entries of one compiler. Those that can never fit again are dropped."""
        if any(entry.is_dead for entry in self.all_entries):
            self.refresh()
        return [entry for entry in self.all_entries if entry.compiler() is compiler]

    def refresh(self, *added: CacheEntry) -> None:
        """Show the hook the entries that may fit: none that was compiled under other switches."""
        with all_caches.lock:
            alive = [entry for entry in self.all_entries if not entry.is_dead]
            self.all_entries = sorted([*alive, *added], key=lambda entry: entry.is_last_resort)
            now = settings.switches()
            self.entries[:] = [entry.native for entry in self.all_entries if entry.switches == now]

    def clear(self) -> None:
        with all_caches.lock:
            self.all_entries, self.entries[:], self.namesakes = [], [], 1
            self.histories.clear()
            _named.pop(vars(self).pop("unique_name", ""), None)
            if "shared" in vars(self):
                self.shared.stubs.clear()
                self.shared.resume_caches.clear()
                self.shared.work, self.shared.is_idle = None, False

    def resume_cache(self, point: ResumePoint) -> "CodeCache":
        if point not in self.shared.resume_caches:
            cache = CodeCache()
            cache.shared, cache.point = self.shared, point
            cache.name = cache.unique_name
            self.shared.resume_caches[point] = cache
        return self.shared.resume_caches[point]

    def resume_code(self, throwing: bool) -> CodeType:
        """The resume function. The trampoline asks for it when the rest must run uncompiled."""
        if throwing not in self._resume_codes:
            self._resume_codes[throwing] = encode.resume_code(self.program, self.point, throwing)
        return self._resume_codes[throwing]


class Start(CodeCache):
    """The cache that hangs on a code object. Most belong to libraries, and are never decoded."""

    is_resume_point = False

    def __init__(self, code: CodeType) -> None:
        super().__init__()
        self._code: Any = weakref.ref(code)
        self.name = code.co_name
        self.is_library = (
            skip_rules.is_written_by_a_library(code) or id(code) in generated.assembled
        )
        self.is_off_limits = skip_rules.is_off_limits(code.co_filename)

    @property
    def code(self) -> CodeType:
        return self._code()

    @functools.cached_property
    def shared(self) -> Shared:  # type: ignore[override]
        return Shared(decode(self.code))

    @functools.cached_property
    def point(self) -> ResumePoint:  # type: ignore[override]
        return ResumePoint(0, self.program.parameters)


class AllCaches:
    def __init__(self) -> None:
        self.by_id: weakref.WeakValueDictionary[int, CodeCache] = weakref.WeakValueDictionary()
        self.lock = threading.RLock()
        """Held while compiling, and for any other change to the entries of a cache."""

    def __iter__(self) -> Iterator[CodeCache]:
        """A snapshot, since the hook adds caches from any thread."""
        return filter(None, [reference() for reference in self.by_id.valuerefs()])

    def refresh(self) -> None:
        for cache in self:
            if cache.all_entries:
                cache.refresh()


all_caches = AllCaches()
_named: weakref.WeakValueDictionary[str, CodeCache] = weakref.WeakValueDictionary()

_runtime.set_cache_factory(Start)
settings.on_switch.append(all_caches.refresh)
