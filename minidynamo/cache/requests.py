"""A call that no cache entry fitted, on its way to a new entry: compiled, or else uncompiled.

Dynamo: the bookkeeping of `convert_frame.py`.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from minidynamo import events, plugins
from minidynamo.cache import fallbacks, recompiles, skip_rules
from minidynamo.cache.code_cache import CacheEntry, Callers, CodeCache, callers_of, has_died
from minidynamo.cpython import generated
from minidynamo.errors import GraphBreakError, MinidynamoError
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.tracing import FrameCompiled, FrameSkipped, GraphBreak, GraphCaptured
from minidynamo.guards.checks import Check, Guard, has_type, is_exactly
from minidynamo.guards.program import GuardProgram
from minidynamo.rewrite.hand_off import HAND_OFFS
from minidynamo.settings import switches
from minidynamo.tracer.breaks import REWORDINGS, Break, LeaveUncompiled, Unsupported
from minidynamo.tracer.root import RootFrame, argument_sources
from minidynamo.tracer.trace import Options

if TYPE_CHECKING:
    from minidynamo.rewrite.frame import RewrittenFrame

# The events that an entry keeps. They hold only text and graphs.
KEPT = (GraphCaptured, KernelGenerated, WrapperGenerated, events.Postponed)
# Breaks that are nothing for the user to mend.
UNREPORTED = (Break.RAISES.name, Break.SEQUEL.name)

_serials = itertools.count(1)


class CompileRequest:
    callers = Callers()
    causes: tuple[str, ...] = ()
    """What has changed, if this is a recompile."""
    graph_break: GraphBreak | None = None
    is_in_users_backend = False

    def __init__(
        self, compiler: Any, hooked: Any, cache: CodeCache, function: FunctionType, values: Any
    ) -> None:
        self.compiler, self.cache, self.function, self.values = compiler, cache, function, values
        self.requester, self.is_root = hooked._function, function.__code__ is hooked._root_code
        self.is_requested = cache.is_resume_point or self.is_root
        """False for a frame that uncompiled code merely happens to call."""
        self.earlier = cache.entries_of(compiler)
        numbers = (each.compiled.entry for each in self.earlier if each.compiled)
        self.number = max(numbers, default=-1) + 1
        self.serial, self.switches = next(_serials), switches()
        self.break_guards: list[Guard] = []
        """Guards from attempts at tracing that were given up, on what made them fail."""
        self.heard: list[events.Event] = []
        self.on_fault: Callable[[Exception], None] = fallbacks.FaultReporter(cache.name)
        """For when the compiled graph fails, and the traced one does not."""

    @property
    def inputs(self) -> list[tuple[Any, Any]]:
        sources = argument_sources(self.cache.program, self.cache.point)
        return list(zip(self.values, sources, strict=True))

    def reuse_or_skip(self) -> CacheEntry | None:
        """The entry to run, if there is a reason not to compile."""
        self.callers = callers_of(self.function, self.inputs, self.is_root)
        if held_back := plugins.ask_torch("misses", self):
            return held_back
        if self.earlier and (entry := recompiles.find_fit(self) or recompiles.check_limit(self)):
            return entry
        if not self.is_requested and not skip_rules.may_touch_tensors(self.function, self.values):
            return self.skip("it has nothing to do with tensors")
        if not self.is_requested and self.cache.shared.is_idle:
            return self.skip("it has a graph break, and computes only on single elements")
        return None

    def history(self) -> dict[str, set[Any]]:
        """The values that each number and size had in the earlier traces for callers like these."""
        histories = self.cache.histories.setdefault(self.compiler, {})
        for key in [*filter(has_died, histories)]:
            del histories[key]
        return histories.setdefault(self.callers.dynamic_key, {})

    def options(self) -> Options:
        compiler, cache = self.compiler, self.cache
        rest = cache.is_resume_point, self.history(), compiler.is_foreign, compiler.is_default
        is_experiment = hasattr(compiler.backend(), "passes") or bool(self.switches.save_policy)
        return Options(compiler.fullgraph, compiler.dynamic, *rest, is_experiment)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Name generated code after the new entry, and keep the events of compiling it."""
        naming = generated.for_entry(f"{self.cache.unique_name}_{self.number}")
        with naming, events.listening(self.heard.append, is_watching=False):
            yield

    def note_break(self, failure: Unsupported, frame: RootFrame) -> None:
        if self.compiler.fullgraph and failure.is_users_exception:
            self.break_guards += frame.trace.guards
            raise LeaveUncompiled(failure.reason, is_users_exception=True) from None
        if note := HAND_OFFS.find("failures"):
            note(self.cache, frame, failure)
        if self.graph_break:  # A later failure only moves the same break further up.
            return
        stack = failure.stack or (frame.location,)
        reword = REWORDINGS.find("libraries") if failure.frames else None
        kind, reason = reword(failure) if reword else (failure.kind, failure.reason)
        event = GraphBreak(kind.name, reason, kind.value, stack)
        if self.compiler.fullgraph:
            raise GraphBreakError(f"fullgraph=True, but the graph breaks: {event}") from None
        self.graph_break = event
        if event.kind not in UNREPORTED and event.key not in self.compiler.reported_breaks:
            self.compiler.reported_breaks.add(event.key)
            events.emit(event)

    def install(self, guards: GuardProgram, rewritten: RewrittenFrame) -> CacheEntry:
        """Put a rewritten frame in the cache behind its guards, and tell of it."""
        cache, stub = self.cache, rewritten.stub
        compiled = FrameCompiled(
            name=cache.name,
            location=cache.location,
            entry=self.number,
            rewritten_source=rewritten.source,
            graph=rewritten.graph_name,
            resumes=tuple(each.name for each in stub.exits) if stub else (),
            cache=cache.unique_name,
            serial=self.serial,
            graph_break=self.graph_break if stub else None,
        )
        entry = self.add_entry(guards, rewritten.function(), stub=stub, compiled=compiled)
        events.emit(events.described("entry", cache, entry) or compiled)
        return entry

    def add_entry(self, guards: GuardProgram, rewritten: Any = None, **fields: Any) -> CacheEntry:
        entry = CacheEntry(
            guards.entry(self.compiler.key, rewritten),
            guards,
            rewritten,
            weakref.ref(self.compiler),
            weakref.ref(self.requester),
            self.callers.recompile_key,
            self.callers.dynamic_key,
            self.causes,
            self.serial,
            self.switches,
            unrequested=self.cache.shared if rewritten and not self.is_requested else None,
            compile_events=tuple(x for x in self.heard if rewritten and isinstance(x, KEPT)),
            **fields,
        )
        self.cache.refresh(entry)
        return entry

    # The rest is for frames that are left uncompiled.

    def skip(self, reason: str, instead: Any = None) -> CacheEntry:
        """Leave uncompiled the calls that would break in the same way, or have the same types."""
        events.emit(FrameSkipped(self.cache.name, reason, self.cache.unique_name))
        checks = [has_type(source, type(real)) for real, source in self.inputs]
        guards = self.break_guards or self.guards_of(checks)
        return self.add_entry(GuardProgram(guards), instead, reason=reason)

    def give_up(self, reason: str, instead: Any = None) -> CacheEntry:
        """Leave uncompiled every call for these callers that no other entry fits."""
        guards = self.guards_of([is_exactly(source, real) for real, source in self.callers.members])
        return self.add_entry(GuardProgram(guards), instead, reason=reason, is_last_resort=True)

    def guards_of(self, checks: list[Check]) -> list[Guard]:
        return [Guard(check, self.cache.location, False) for check in checks]

    def refuse(self, refusal: LeaveUncompiled) -> CacheEntry:
        if self.compiler.fullgraph and not refusal.is_users_exception:
            raise GraphBreakError(f"{self.cache.name} cannot be compiled: {refusal}") from None
        return self.skip(str(refusal), refusal.instead)

    def fall_back(self, fault: Exception) -> CacheEntry:
        fallbacks.report_fault(self.cache.name, fault)
        return self.give_up("minidynamo failed on it")

    def is_our_fault(self, error: Exception) -> bool:
        """A warning is not: it is raised if the user's filters say so."""
        return not self.is_in_users_backend and not isinstance(error, MinidynamoError | Warning)

    @contextlib.contextmanager
    def calling_users_backend(self) -> Iterator[None]:
        """Its errors are the user's to see, both now and when its graph runs."""
        self.is_in_users_backend, self.on_fault = True, fallbacks.pass_on
        yield
        self.is_in_users_backend = False
