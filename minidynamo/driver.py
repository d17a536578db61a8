"""What happens on a cache miss: the whole pipeline, in order (Dynamo: `convert_frame.py`).

trace the frame -> rewrite it -> hand its graph to the backend -> cache it behind its guards
"""

import contextlib
import gc
import itertools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from minidynamo import _runtime, events, fallbacks
from minidynamo.backends import BUILTIN, Backend
from minidynamo.errors import GraphBreakError, MinidynamoError
from minidynamo.events.timing import timed
from minidynamo.events.tracing import FrameCompiled, GraphBreak, GraphCaptured
from minidynamo.guards.program import GuardProgram
from minidynamo.misses import Miss
from minidynamo.rewrite.frame import RewrittenFrame
from minidynamo.rewrite.sites import Site
from minidynamo.tracer import numbers
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Restart, Unsupported
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.trace import Options

_lock = threading.RLock()


class BackendFailed(BaseException):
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
        self.reported_breaks: set[object] = set()

    def __call__(
        self, hooked: Any, site: Site, function: types.FunctionType, values: tuple[Any, ...]
    ) -> _runtime.Entry:
        """The frame hook calls this. It returns the entry to run, which is now in the cache."""
        with _lock, collecting_afterwards():
            return self.entry_for(Miss(self, site, function, values, hooked._root_code))

    def entry_for(self, miss: Miss) -> _runtime.Entry:
        try:
            return miss.settle_without_compiling() or self.compile(miss)
        except LeaveUncompiled as refusal:
            if self.fullgraph and not refusal.is_users_exception:
                raise GraphBreakError(f"{miss.site.name} cannot be compiled: {refusal}") from None
            return miss.skip(str(refusal))
        except BackendFailed as carrier:
            error = carrier.args[0]
        except (MinidynamoError, Warning):  # A warning is raised if the user's filters say so.
            raise
        except Exception as fault:
            fallbacks.report_fault(miss.site.name, fault)
            return miss.give_up()
        raise error

    @timed("guards")  # All that is not one of the phases inside it.
    def compile(self, miss: Miss) -> _runtime.Entry:
        rewritten = self.trace(miss)
        trace, site, graph_name = rewritten.trace, miss.site, None
        if rewritten.graph:
            graph_name = f"graph_{next(self.graph_numbers)}"
            events.emit(GraphCaptured(graph_name, site.name, rewritten.graph))
            rewritten.call_graph(graph_name, *self.call_backend(rewritten))
        numbers.collect_guards(trace, may_break=False)  # The backend may have asked about sizes.
        trace.guard_aliasing()

        guards = GuardProgram([*trace.guards, *miss.obstacles], rewritten.parameters)
        entry = miss.install(guards, rewritten.function(), has_graph=bool(graph_name))
        compiled = FrameCompiled(
            name=site.name,
            location=site.location,
            entry=len(miss.earlier),
            guards=guards.records() if events.watching() else (),
            rewritten_source=rewritten.source,
            graph=graph_name,
            resumes=rewritten.resumes,
        )
        events.emit(compiled)
        return entry

    @timed("tracing")
    def trace(self, miss: Miss) -> RewrittenFrame:
        """Trace until something is unsupported; then trace again, and stop before that."""
        site, stop = miss.site, None
        options = Options(
            self.fullgraph, self.dynamic, site.is_resume_point, miss.history, site.shared.long_loops
        )
        while True:
            frame = RootFrame(site.program, site.point, miss.function, miss.values, options, stop)
            try:
                rewritten = RewrittenFrame(site, frame, frame.trace_segment())
                frame.emit_steps(site.name)
                return rewritten
            except Restart:
                continue
            except Unsupported as failure:
                if self.fullgraph and failure.is_users_exception:
                    miss.obstacles += frame.trace.guards
                    raise LeaveUncompiled(failure.reason, is_users_exception=True) from None
                if stop is None:  # A later failure only moves the same break further up.
                    self.report_break(failure, frame)
                stop = frame.where_to_stop(failure)
            finally:
                miss.obstacles += frame.trace.obstacles
                frame.trace.torch_state.restore()

    def report_break(self, failure: Unsupported, frame: RootFrame) -> None:
        stack = failure.stack or (frame.location,)
        event = GraphBreak(failure.kind.name, failure.reason, failure.kind.value, stack)
        if self.fullgraph:
            raise GraphBreakError(f"fullgraph=True, but the graph breaks: {event}") from None
        key = (stack[-1], failure.reason)
        if key not in self.reported_breaks and failure.kind not in (Break.RAISES, Break.SEQUEL):
            self.reported_breaks.add(key)
            events.emit(event)

    @timed("backend")
    def call_backend(
        self, rewritten: RewrittenFrame
    ) -> tuple[Callable[..., Any], Callable[[Exception], None]]:
        """The compiled graph, and what to do if it fails where the traced graph does not."""
        backend = self.backend()
        assert backend is not None and rewritten.graph
        if any(backend is each for each in BUILTIN.values()):
            compiled = backend(rewritten.graph, rewritten.example_inputs)
            return compiled, fallbacks.reporting_once(rewritten.name)
        try:
            compiled = backend(rewritten.graph, rewritten.example_inputs)
            if not callable(compiled):
                raise TypeError(f"a backend must return a callable, not {type(compiled).__name__}")
        except Exception as error:
            raise BackendFailed(error) from None
        return compiled, fallbacks.pass_on


@contextlib.contextmanager
def collecting_afterwards() -> Iterator[None]:
    """A trace is full of cycles, and refers to the user's objects, which must die on time.

    With the collector off meanwhile, all of it is still in the youngest generation at the end,
    which is quick to collect.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()
