"""Backends: what turns a captured graph into something to call (Dynamo: `backends/`).

A backend is any callable `(torch.fx.GraphModule, example_inputs) -> callable`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from minidynamo import events, settings
from minidynamo.arrays import is_array_node
from minidynamo.arrays.user_lines import forward_of
from minidynamo.codegen import TARGETS, check_available, compile_graph
from minidynamo.events.lowering import GraphNotLowered
from minidynamo.lowering import edits, lower
from minidynamo.research.passes import Generate, Pass, Passes, PassResult, run_passes

Function = Callable[..., Any]
Backend = Callable[[GraphModule, list[Any]], Function]

NO_PASSES = Passes()


def eager(graph: GraphModule, example_inputs: list[Any]) -> Function:
    """Run the graph as it was traced."""
    return forward_of(graph)


@dataclass(frozen=True)
class Lowering:
    """Lower the graph, fuse it, and generate kernels for a target."""

    target: str | None
    """Without one, the lowered graphs run unfused, which tells a fault of lowering from one of a
    kernel."""
    passes: Passes = NO_PASSES
    check: bool = False

    def __call__(self, graph: GraphModule, example_inputs: list[Any]) -> Function:
        switches = settings.switches()  # A backward graph is compiled later, on its first use.
        compile_tensors = functools.partial(
            lower, compiler=functools.partial(self.compile_aten, switches)
        )
        if not any(map(is_array_node, graph.graph.nodes)):
            return compile_tensors(graph, example_inputs)
        if graph.meta.get("has_unknown_arrays"):
            events.emit(GraphNotLowered("a pass has changed its NumPy calls"))
            return forward_of(graph)
        from minidynamo.arrays.kernels import compile_arrays  # Most programs never need it.

        def generate(graph: GraphModule, passes: Sequence[Pass]) -> Function:
            with settings.pinned(switches):
                return compile_arrays(graph, self.target, compile_tensors, passes)

        return self.finish("torch", [(None, graph)], generate)

    def compile_aten(self, switches: settings.Switches, graph: GraphModule) -> Function:
        def generate(graph: GraphModule, passes: Sequence[Pass]) -> Function:
            with settings.pinned(switches):
                return compile_graph(graph, self.target, passes) if self.target else graph.forward

        return self.finish("aten", run_passes(graph, "aten", self.passes.aten), generate)

    def finish(self, level: str, history: list[PassResult], generate: Generate) -> Function:
        graph, loops = history[-1][1], self.passes.loops
        compiled = generate(graph, loops)
        if not self.check:
            return compiled
        from minidynamo.research import check

        return check.checked(level, history, compiled, check.blame_kernels(graph, generate, loops))


@dataclass(frozen=True)
class Pipeline:
    """Any backend, with the user's passes and perhaps in check mode."""

    backend: Backend
    passes: Passes
    check: bool

    def __post_init__(self) -> None:
        is_lowered = isinstance(self.backend, Lowering)
        has_loops = isinstance(self.backend, Lowering) and self.backend.target
        for level, is_reached in (("aten", is_lowered), ("loops", has_loops)):
            if getattr(self.passes, level) and not is_reached:
                raise ValueError(
                    f"this backend never reaches the level {level!r}, so those passes would not "
                    f"run; use one of {', '.join(map(repr, TARGETS))}"
                )

    def __call__(self, graph: GraphModule, example_inputs: list[Any]) -> Function:
        history, backend = run_passes(graph, "torch", self.passes.torch), self.backend
        what = f"the backend {settings.name_of(backend)}"
        if isinstance(backend, Lowering):
            backend, what = Lowering(backend.target, self.passes, self.check), "the lowered graph"
        if not self.check:
            return backend(graph, example_inputs)
        from minidynamo.research import check

        history[-1] = history[-1][0], edits.copy_of(graph)  # The backend may edit it too.
        if not callable(compiled := backend(graph, example_inputs)):
            return compiled
        return check.checked("torch", history, compiled, check.blame_backend(history[-1][1], what))


BUILTIN: dict[str, Backend] = {
    **{target: Lowering(target) for target in TARGETS},
    "aten": Lowering(None),
    "eager": eager,
}
_registered: dict[str, Backend] = {}


def with_options(backend: Backend, passes: Passes, check: bool) -> Backend:
    return Pipeline(backend, passes, check) if check or any(passes) else backend


def is_ours(backend: Backend) -> bool:
    """Whether a failure of it is a fault in minidynamo. The user's own errors are passed on."""
    inner = backend.backend if isinstance(backend, Pipeline) else backend
    return any(inner is each for each in BUILTIN.values())


def list_backends() -> list[str]:
    """The names that `compile(backend=...)` accepts."""
    return sorted(BUILTIN | _registered)


def register_backend(fn: Backend | None = None, *, name: str | None = None) -> Any:
    """Give a backend a name, by default its own. Also a decorator."""
    if fn is None:
        return functools.partial(register_backend, name=name)
    if not callable(fn):
        raise TypeError(f"a backend must be callable, not {type(fn).__name__}")
    name = getattr(fn, "__name__", None) if name is None else name
    if not isinstance(name, str) or not name:
        raise TypeError("register_backend() needs name=, a string, for this callable")
    if name in BUILTIN:
        raise ValueError(f"{name!r} is the name of a built-in backend; choose another")
    _registered[name] = fn
    return fn


def find_backend(backend: str | Backend) -> Backend:
    if callable(backend):
        return backend
    names = ", ".join(map(repr, list_backends()))
    valid = f"use one of {names}, or a callable (graph_module, example_inputs) -> callable"
    if not isinstance(backend, str):
        raise TypeError(f"a backend cannot be of type {type(backend).__name__}; {valid}")
    if backend not in list_backends():
        raise ValueError(f"unknown backend {backend!r}; {valid}")
    if backend in TARGETS:
        check_available(backend)
    return (BUILTIN | _registered)[backend]
