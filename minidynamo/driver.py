"""What happens on a cache miss: the whole pipeline, in order (Dynamo: `convert_frame.py`).

trace the frame ─► rewrite it ─► hand its graph to the backend ─► cache it behind its guards
"""

import itertools
import threading
import types
import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from minidynamo import _runtime, events, families
from minidynamo.backends import BUILTIN, Backend
from minidynamo.errors import (
    FallbackWarning,
    GraphBreakError,
    InternalError,
    MinidynamoError,
    RecompileLimitWarning,
)
from minidynamo.events.tracing import (
    Fallback,
    FrameCompiled,
    FrameSkipped,
    GraphBreak,
    GraphCaptured,
    Recompiled,
)
from minidynamo.guards.checks import Check, Guard, has_type
from minidynamo.guards.program import GuardProgram
from minidynamo.rewrite.frame import RewrittenFrame
from minidynamo.rewrite.sites import Site, Version
from minidynamo.settings import config
from minidynamo.tracer import numbers
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Restart, Unsupported
from minidynamo.tracer.root import RootFrame, argument_sources
from minidynamo.tracer.trace import Options

# All the families of one site together may have this many times the recompile limit.
FAMILIES_PER_SITE = 32

_lock = threading.RLock()


class UsersError(BaseException):
    """Carries an error of the user's own backend past the handler for minidynamo's faults."""


class Compiler:
    """One choice of backend and options. Functions compiled with the same one share entries."""

    def __init__(
        self, backend: Callable[[], Backend | None], fullgraph: bool, dynamic: bool | None
    ) -> None:
        self.backend = backend
        """A function that gives the backend, which lives only as long as its user keeps it."""
        self.fullgraph, self.dynamic = fullgraph, dynamic
        self.key = object()
        self.reset()

    def reset(self) -> None:
        self.graph_numbers = itertools.count()
        self.reported: set[object] = set()

    def __call__(
        self, hooked: Any, site: Site, function: types.FunctionType, values: tuple[Any, ...]
    ) -> _runtime.Entry:
        """The frame hook calls this. It returns the entry to run, which is now in the cache."""
        with _lock:
            miss = None
            try:
                miss = Miss(self, site, function, values, hooked._root_code)
                return miss.resolve()
            except UsersError as carrier:
                error = carrier.args[0]
            except MinidynamoError:
                raise
            except Exception as fault:
                report_fault(site.name, fault)
                return miss.leave_uncompiled([]) if miss else GuardProgram([]).entry(self.key, None)
        raise error


def report_fault(frame: str, fault: Exception) -> None:
    reason = f"{type(fault).__name__}: {fault}"
    events.emit(Fallback(frame, reason))
    if config.strict:
        raise InternalError(f"minidynamo failed on {frame}: {reason}") from fault
    advice = "Set MINIDYNAMO_STRICT=1 for the traceback."
    message = f"{frame} runs uncompiled after a fault in minidynamo ({reason}). {advice}"
    warnings.warn(message, FallbackWarning, stacklevel=3)


class Miss:
    """One call that no entry of a site fitted."""

    def __init__(
        self,
        compiler: Compiler,
        site: Site,
        function: types.FunctionType,
        values: tuple[Any, ...],
        root_code: types.CodeType | None,
    ) -> None:
        self.compiler, self.site, self.function, self.values = compiler, site, function, values
        self.is_requested = site.point.index > 0 or function.__code__ is root_code
        self.sources = argument_sources(site.shared.program, site.point)
        self.members = families.members(function, list(zip(values, self.sources, strict=True)))
        self.family, self.kin = families.family_of(self.members), families.kin_of(self.members)
        site.set_versions([v for v in site.versions if v.owner() and not v.guards.is_stale])
        self.earlier = [version for version in site.versions if version.owner() is compiler]
        self.causes: tuple[str, ...] = ()
        self.obstacles: list[Guard] = []

    def resolve(self) -> _runtime.Entry:
        if entry := self.diagnose():
            return entry
        if not self.is_requested and not families.may_touch_tensors(self.function, self.values):
            return self.skip("it has nothing to do with tensors")
        own = [version for version in self.earlier if version.family == self.family]
        if len(own) >= config.recompile_limit:
            return self.give_up(own, families.family_checks(self.members))
        if len(self.earlier) >= config.recompile_limit * FAMILIES_PER_SITE:
            return self.give_up(self.earlier, [])
        try:
            return self.compile()
        except LeaveUncompiled as refusal:
            if self.compiler.fullgraph:
                raise GraphBreakError(f"{self.site.name} cannot be compiled: {refusal}") from None
            return self.skip(str(refusal))

    def diagnose(self) -> _runtime.Entry | None:
        """Record why the nearest entry missed. One may fit after all, if another thread made it."""
        nearest = None
        for number, version in enumerate(self.earlier):
            report = version.entry.diagnose(self.function, self.values)
            distance = version.guards.distance(report)
            if distance == 0:
                return version.entry
            if version.kin == self.kin and (nearest is None or distance <= nearest[0]):
                nearest = distance, number, version, report
        if nearest:
            _, number, version, report = nearest
            failures = tuple(version.guards.failures(report))
            self.causes = tuple(dict.fromkeys(failure.subject for failure in failures))
            events.emit(Recompiled(self.site.name, number, failures))
        return None

    def compile(self) -> _runtime.Entry:
        rewritten = self.trace()
        if rewritten is None:
            return self.leave_uncompiled(self.obstacles)
        trace, graph_name = rewritten.trace, None
        if rewritten.graph:
            graph_name = f"graph_{next(self.compiler.graph_numbers)}"
            events.emit(GraphCaptured(graph_name, self.site.name, rewritten.graph))
            rewritten.call_graph(graph_name, *self.call_backend(rewritten))
        numbers.collect_guards(trace, may_break=False)  # The backend may have asked about sizes.
        trace.guard_aliasing()

        guards = GuardProgram([*trace.guards, *self.obstacles], rewritten.parameters)
        entry = guards.entry(self.compiler.key, rewritten.function())
        if guards.distance(report := entry.diagnose(self.function, self.values)):
            raise AssertionError(
                f"a guard fails at once: {', '.join(map(str, guards.failures(report)))}"
            )
        self.install(entry, guards, has_graph=bool(graph_name))
        records = [guard.record() for guard in guards.guards.values()] if events.watching() else []
        resumes = [site.name for site in rewritten.step.exits] if rewritten.step else []  # type: ignore[attr-defined]
        events.emit(
            FrameCompiled(
                *(self.site.name, self.site.location, len(self.earlier), tuple(records)),
                *(rewritten.source, graph_name, tuple(resumes)),
            )
        )
        return entry

    def trace(self) -> RewrittenFrame | None:
        """Trace until something is unsupported; then trace again, and stop before that."""
        site, compiler = self.site, self.compiler
        history = site.histories.setdefault(compiler, {}).setdefault(self.kin, {})
        is_resumed = site.point.index > 0
        options = Options(
            compiler.fullgraph, compiler.dynamic, is_resumed, history, site.shared.long_loops
        )
        stop = None
        while True:
            frame = RootFrame(
                site.shared.program, site.point, self.function, self.values, options, stop
            )
            try:
                return RewrittenFrame(site, frame, frame.trace_segment())
            except Restart:
                continue
            except Unsupported as failure:
                if compiler.fullgraph and failure.kind is Break.RAISES:
                    self.obstacles += frame.trace.guards
                    return None
                last = len(frame.trace.step_starts) - 1
                assert failure.step is not None
                if stop is None:
                    self.report_break(failure, frame)
                elif stop == 0:
                    raise AssertionError(f"cannot break anywhere: {failure.reason}") from None
                stop = (
                    min(failure.step, last - (stop is not None)) if failure.step >= 0 else last - 1
                )
            finally:
                self.obstacles += frame.trace.obstacles
                frame.trace.torch_state.restore()

    def report_break(self, failure: Unsupported, frame: RootFrame) -> None:
        stack = failure.stack or (frame.location,)
        event = GraphBreak(failure.kind.name, failure.reason, failure.kind.value, stack)
        if self.compiler.fullgraph:
            raise GraphBreakError(f"fullgraph=True, but the graph breaks: {event}") from None
        # A `for` over a real iterator only carries on from the break that made it real.
        is_sequel = frame.instruction.name == "FOR_ITER" and len(stack) == 1
        key = (stack[-1], failure.reason)
        if key not in self.compiler.reported and not is_sequel and failure.kind is not Break.RAISES:
            self.compiler.reported.add(key)
            events.emit(event)

    def call_backend(
        self, rewritten: RewrittenFrame
    ) -> tuple[Callable[..., Any], Callable[[Exception], None]]:
        """The compiled graph, and what to do if it fails where the traced graph does not."""
        backend = self.compiler.backend()
        assert backend and rewritten.graph
        if backend in BUILTIN.values():
            return backend(rewritten.graph, rewritten.example_inputs), fault_reporter(
                self.site.name
            )
        try:
            compiled = backend(rewritten.graph, rewritten.example_inputs)
            if not callable(compiled):
                raise TypeError(f"a backend must return a callable, not {type(compiled).__name__}")
        except Exception as error:
            raise UsersError(error) from None
        return compiled, pass_on

    def skip(self, reason: str) -> _runtime.Entry:
        events.emit(FrameSkipped(self.site.name, reason))
        if self.obstacles:
            return self.leave_uncompiled(self.obstacles)
        pairs = zip(self.sources, self.values, strict=True)
        return self.leave_uncompiled(self.guards_of([has_type(at, type(x)) for at, x in pairs]))

    def give_up(self, versions: list[Version], checks: list[Check]) -> _runtime.Entry:
        """Past the limit, calls that miss run uncompiled. What they call is still compiled."""
        counts = Counter(self.causes + sum((version.causes for version in versions), ()))
        ranking = "".join(f"\n  {count} times: {cause}" for cause, count in counts.most_common(10))
        message = (
            f"{self.site.name} ({self.site.location}) has reached config.recompile_limit "
            f"({config.recompile_limit}); calls that fit none of its compiled versions now run "
            f"uncompiled. What kept changing:{ranking}"
        )
        if self.compiler.fullgraph:
            raise GraphBreakError(f"fullgraph=True, but {message}")
        entry = self.leave_uncompiled(self.guards_of(checks), is_last_resort=True)
        if self.is_requested or any(version.has_graph for version in versions):
            events.emit(Fallback(self.site.name, message))
            warnings.warn(message, RecompileLimitWarning, stacklevel=4)
        return entry

    def guards_of(self, checks: list[Check]) -> list[Guard]:
        return [Guard(check, self.site.location, False) for check in checks]

    def leave_uncompiled(self, guards: list[Guard], is_last_resort: bool = False) -> _runtime.Entry:
        if not guards and not is_last_resort:
            guards, is_last_resort = self.guards_of(families.family_checks(self.members)), True
        program = GuardProgram(guards)
        entry = program.entry(self.compiler.key, None)
        self.install(entry, program, is_last_resort=is_last_resort)
        return entry

    def install(self, entry: _runtime.Entry, guards: GuardProgram, **flags: bool) -> None:
        owner = weakref.ref(self.compiler)
        version = Version(entry, guards, owner, self.family, self.kin, self.causes, **flags)
        self.site.set_versions([*self.site.versions, version])


def pass_on(error: Exception) -> None:
    raise error


def fault_reporter(frame: str) -> Callable[[Exception], None]:
    has_warned = False

    def report(fault: Exception) -> None:
        nonlocal has_warned
        if config.strict or not has_warned:
            has_warned = True
            report_fault(frame, fault)

    return report
