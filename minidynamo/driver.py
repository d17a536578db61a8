"""What happens on a cache miss: the whole pipeline, in order (Dynamo: `convert_frame.py`).

Read `Compiler.compile` first. Whatever is not the pipeline is left to the request: whether to
compile at all, the cache, the record of events, and what to do after a fault.
"""

import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.fx import GraphModule

from minidynamo import _runtime, events
from minidynamo.backends import DEFAULT, foreign, is_ours
from minidynamo.cache import gc_pause
from minidynamo.cache.code_cache import CacheEntry, CodeCache
from minidynamo.cache.requests import CompileRequest
from minidynamo.events import timed
from minidynamo.events.tracing import GraphCaptured
from minidynamo.guards.program import GuardProgram
from minidynamo.rewrite.frame import RewrittenFrame
from minidynamo.tensors import torch_private
from minidynamo.tracer import numbers
from minidynamo.tracer.breaks import LeaveUncompiled, Restart, Unsupported
from minidynamo.tracer.root import RootFrame


class Compiler:
    """One choice of backend and options. Functions compiled with the same one share entries."""

    def __init__(self, backend: Callable[[], Any], fullgraph: bool, dynamic: bool | None) -> None:
        self.backend = backend
        """A function that gives the backend, which lives only as long as its user keeps it."""
        self.fullgraph, self.dynamic = fullgraph, dynamic
        self.is_foreign, self.is_default = not is_ours(backend()), backend() is DEFAULT
        self.key = object()
        """By this the hook knows which entries of a cache are this compiler's."""
        self.reset()

    def reset(self) -> None:
        self.graph_numbers = itertools.count()
        self.reported_breaks: set[object] = set()

    @timed("guards")  # The time that tracing and the backend leave over goes to the guards.
    def compile(self, request: CompileRequest) -> CacheEntry:
        # 1. Interpret the bytecode. That gives a graph, guards, and the side effects to replay.
        rewritten = self.trace(request)
        trace, graph = rewritten.trace, rewritten.graph

        # 2. The backend makes a function of the graph, and the rewritten frame calls that.
        if graph:
            name = f"graph_{next(self.graph_numbers)}"
            events.emit(GraphCaptured(name, request.cache.name, graph))
            compiled = self.call_backend(request, graph, rewritten.example_inputs)
            rewritten.call_graph(name, compiled, request.on_fault)

        # 3. The guards say which calls the rewritten frame is right for, and load its arguments.
        if trace.symbols:  # The backend may have asked about sizes.
            numbers.collect_guards(trace, may_break=False)
        trace.guard_aliasing()
        guards = GuardProgram([*trace.guards, *request.break_guards], rewritten.parameters)
        return request.install(guards, rewritten)

    @timed("tracing")
    def trace(self, request: CompileRequest) -> RewrittenFrame:
        """Trace until something is unsupported; then trace again, and stop before that."""
        cache, options, stop = request.cache, request.options(), None
        while True:
            frame = RootFrame(
                cache.program, cache.point, request.function, request.values, options, stop
            )
            try:
                return RewrittenFrame(cache, frame, frame.trace_segment())
            except Restart:  # The trace changed what its own guards had read.
                continue
            except Unsupported as failure:
                request.note_break(failure, frame)
                stop = frame.where_to_stop(failure)
            finally:  # The entry must also guard what caused a break, which the next try skips.
                request.break_guards += frame.trace.break_guards
                if frame.trace.torch_state.at_entry:
                    frame.trace.torch_state.restore()

    @timed("backend")
    def call_backend(
        self, request: CompileRequest, graph: GraphModule, example_inputs: list[Any]
    ) -> Callable[..., Any]:
        if not self.is_foreign:
            return self.backend()(graph, example_inputs)
        with request.calling_users_backend():
            return foreign.compile_graph(self.backend, graph, example_inputs)

    @gc_pause.paused()
    @torch_private.modes_restored()
    def __call__(
        self, hooked: Any, cache: CodeCache, function: FunctionType, values: tuple[Any, ...]
    ) -> _runtime.Entry:
        """The frame hook calls this. It returns the entry to run, which is now in the cache."""
        request = CompileRequest(self, hooked, cache, function, values)
        if self.fullgraph and not request.is_requested:  # Its caller is on the way to an error.
            return GuardProgram([]).entry(self.key, None)
        try:
            if entry := request.reuse_or_skip():
                return entry.native
            with request.recording():
                return self.compile(request).native
        except Restart:  # The backend has refused an op, which is a graph break from now on.
            return self(hooked, cache, function, values)
        except LeaveUncompiled as refusal:
            return request.refuse(refusal).native
        except Exception as error:
            if not request.is_our_fault(error):
                raise
            return request.fall_back(error).native
