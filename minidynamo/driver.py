"""What happens on a cache miss: the whole pipeline, in order (Dynamo: `convert_frame.py`).

trace the frame -> rewrite it -> hand its graph to the backend -> cache it behind its guards
"""

import copy
import itertools
import os
import threading
import types
from collections.abc import Callable
from typing import Any

from minidynamo import _runtime, events
from minidynamo.backends import Backend, foreign, is_ours
from minidynamo.cache import fallbacks, gc_pause
from minidynamo.cache.code_cache import CacheEntry, CodeCache, all_caches
from minidynamo.cache.requests import CompileRequest
from minidynamo.cpython import generated
from minidynamo.errors import GraphBreakError, MinidynamoError
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.timing import timed
from minidynamo.events.tracing import FrameCompiled, GraphBreak, GraphCaptured
from minidynamo.guards.program import GuardProgram
from minidynamo.rewrite.frame import RewrittenFrame
from minidynamo.tracer import numbers
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Restart, Unsupported
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.trace import Options
from minidynamo.views import records

# The events that an entry keeps. They hold only text, and the graph that the entry needs anyway.
STORY = (GraphCaptured, KernelGenerated, WrapperGenerated)
# Breaks that are nothing for the user to mend.
UNREPORTED = (Break.RAISES.name, Break.SEQUEL.name)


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

    def twin(self) -> "Compiler":
        """A compiler with the same options and a cache of its own."""
        twin = copy.copy(self)
        twin.key = object()
        twin.reset()
        return twin

    def __call__(
        self, hooked: Any, site: CodeCache, function: types.FunctionType, values: tuple[Any, ...]
    ) -> _runtime.Entry:
        """The frame hook calls this. It returns the entry to run, which is now in the cache."""
        return self.version_for(hooked, site, function, values).entry

    def version_for(
        self, hooked: Any, site: CodeCache, function: types.FunctionType, values: tuple[Any, ...]
    ) -> CacheEntry:
        with all_caches.lock, gc_pause.paused():
            return self.compile_or_skip(CompileRequest(self, site, function, values, hooked))

    def compile_or_skip(self, miss: CompileRequest) -> CacheEntry:
        try:
            if version := miss.reuse_or_skip():
                return version
            with generated.for_entry(f"{miss.site.unique_name}_{miss.entry_number}"):
                return self.compile(miss)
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
            return miss.give_up("minidynamo failed on it")
        raise error

    @timed("guards")  # All that is not one of the phases inside it.
    def compile(self, miss: CompileRequest) -> CacheEntry:
        rewritten, graph_break = self.trace(miss)
        trace, site, step, graph_name = rewritten.trace, miss.site, rewritten.step, None
        told: list[events.Event] = []
        if rewritten.graph:
            graph_name = f"graph_{next(self.graph_numbers)}"
            with events.listening(told.append, is_watching=False):
                events.emit(GraphCaptured(graph_name, site.name, rewritten.graph))
                rewritten.call_graph(graph_name, *self.call_backend(rewritten))
        numbers.collect_guards(trace, may_break=False)  # The backend may have asked about sizes.
        trace.guard_aliasing()

        compiled = FrameCompiled(
            name=site.name,
            location=site.location,
            entry=miss.entry_number,
            guards=(),
            rewritten_source=rewritten.source,
            graph=graph_name,
            resumes=tuple(each.name for each in step.exits) if step else (),
            site=site.unique_name,
            serial=miss.serial,
            graph_break=graph_break,
        )
        story = [each for each in told if isinstance(each, STORY)]
        is_reported = graph_break and graph_break.kind not in UNREPORTED
        version = miss.install(
            GuardProgram([*trace.guards, *miss.obstacles], rewritten.parameters),
            rewritten=rewritten.function(),
            step=step,
            work=None if miss.is_requested else site.shared.work,
            compiled=compiled,
            story=(graph_break, *story) if is_reported else tuple(story),
        )
        events.emit(records.in_full(site, version) if events.watching() else compiled)
        return version

    @timed("tracing")
    def trace(self, miss: CompileRequest) -> tuple[RewrittenFrame, GraphBreak | None]:
        """Trace until something is unsupported; then trace again, and stop before that."""
        site, stop, graph_break = miss.site, None, None
        options = Options(
            self.fullgraph, self.dynamic, site.is_resume_point, miss.history, site.shared.long_loops
        )
        while True:
            frame = RootFrame(site.program, site.point, miss.function, miss.values, options, stop)
            try:
                rewritten = RewrittenFrame(site, frame, frame.trace_segment())
                if frame.trace.recorder:
                    frame.trace.recorder.finish(frame, site.name, bool(rewritten.step))
                return rewritten, graph_break if rewritten.step else None
            except Restart:
                continue
            except Unsupported as failure:
                if self.fullgraph and failure.is_users_exception:
                    miss.obstacles += frame.trace.guards
                    raise LeaveUncompiled(failure.reason, is_users_exception=True) from None
                if stop is None:  # A later failure only moves the same break further up.
                    graph_break = self.report_break(failure, frame)
                stop = frame.where_to_stop(failure)
            finally:
                miss.obstacles += frame.trace.obstacles
                frame.trace.torch_state.restore()

    def report_break(self, failure: Unsupported, frame: RootFrame) -> GraphBreak:
        stack = failure.stack or (frame.location,)
        event = GraphBreak(failure.kind.name, failure.reason, failure.kind.value, stack)
        if self.fullgraph:
            raise GraphBreakError(f"fullgraph=True, but the graph breaks: {event}") from None
        if event.key not in self.reported_breaks and event.kind not in UNREPORTED:
            self.reported_breaks.add(event.key)
            events.emit(event)
        return event

    @timed("backend")
    def call_backend(
        self, rewritten: RewrittenFrame
    ) -> tuple[Callable[..., Any], Callable[[Exception], None]]:
        """The compiled graph, and what to do if it fails where the traced graph does not."""
        backend = self.backend()
        assert backend is not None and rewritten.graph
        if is_ours(backend):
            compiled = backend(rewritten.graph, rewritten.example_inputs)
            return compiled, fallbacks.reporting_once(rewritten.name)
        try:
            compiled = foreign.compile_graph(
                self.backend, rewritten.graph, rewritten.example_inputs
            )
        except Exception as error:
            raise BackendFailed(error) from None
        return compiled, fallbacks.pass_on


def after_fork() -> None:
    """A thread that was compiling does not exist in the child, and will never tidy up."""
    _runtime.after_fork()
    if all_caches.lock.acquire(blocking=False):
        all_caches.lock.release()
        return
    all_caches.lock = threading.RLock()
    gc_pause.abandon_pause()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
