"""The options `passes=` and `check=`, as a backend that wraps another.

Around a backend of ours, it takes the same two steps, with passes before and checks after each:

    torch passes -> lower -> ATen passes -> fuse -> loop passes -> generate

Lowering itself calls the forward passes before autograd, and the joint passes after it.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from minidynamo import backends, events, settings
from minidynamo.backends import Backend, Function, Pipeline
from minidynamo.codegen import compile_graph, target_names
from minidynamo.events.lowering import GraphNotLowered
from minidynamo.lowering import graphs
from minidynamo.research import check, loop_passes
from minidynamo.research.check import Generate
from minidynamo.research.passes import Pass, lower_with_passes, run_passes

LEVELS = ("torch", "forward", "joint", "aten", "loops")


@dataclass(frozen=True)
class Experiment(backends.Wrapped):
    backend: Backend
    check: bool
    torch: tuple[Pass, ...]
    aten: tuple[Pass, ...]
    loops: tuple[Pass, ...]
    forward: tuple[Pass, ...] = ()
    joint: tuple[Pass, ...] = ()

    @property
    def passes(self) -> dict[str, tuple[Pass, ...]]:
        return {level: getattr(self, level) for level in LEVELS}

    def map(self, change: Function) -> "Experiment":
        passes = {level: tuple(map(change, each)) for level, each in self.passes.items()}
        return Experiment(change(self.backend), self.check, **passes)

    def __call__(self, graph: GraphModule, example_inputs: list[Any]) -> Function:
        history = run_passes(graph, "torch", self.torch)
        if self.check:  # The backend may edit the graph too.
            history[-1] = graphs.copy_of(graph)
        if isinstance(self.backend, Pipeline):
            blame = functools.partial(check.blame_lowering, self.forward, self.joint)
            compiled = self.lower(graph, example_inputs, self.backend.target)
        else:
            what = f"the backend {settings.name_of(self.backend)}"
            blame = functools.partial(check.blame_backend, what)
            compiled = self.backend(graph, example_inputs)
        if not (self.check and callable(compiled)):
            return compiled
        return check.checked("torch", self.torch, history, compiled, blame)

    def lower(self, graph: GraphModule, example_inputs: list[Any], target: str | None) -> Function:
        switches, other = settings.switches(), backends.compiler_for(graph)

        def compile_aten(aten: GraphModule) -> Function:
            return self.finish("aten", self.aten, aten, generate)

        def generate(graph: GraphModule, passes: Sequence[Pass]) -> Function:
            if passes:
                graph.meta["edit_kernel"] = functools.partial(loop_passes.run_passes, passes=passes)
            with settings.pinned(switches):
                if owner := backends.compiler_for(graph):
                    return owner.compile(graph, target, compile_tensors)
                return compile_graph(graph, target) if target else graph.forward

        compile_tensors = functools.partial(
            lower_with_passes, self.forward, self.joint, compile_aten
        )
        if other is None:
            return compile_tensors(graph, example_inputs)
        if graph.meta.get("has_unknown_calls"):
            events.emit(GraphNotLowered("a pass has changed its NumPy calls"))
            return other.as_traced(graph)
        return self.finish("torch", (), graph, generate)

    def finish(
        self, level: str, passes: tuple[Pass, ...], graph: GraphModule, generate: Generate
    ) -> Function:
        """Run the last passes on a graph, and generate its kernels."""
        history = run_passes(graph, level, passes)
        compiled = generate(graph, self.loops)
        blame = functools.partial(check.blame_kernels, generate, self.loops)
        return check.checked(level, passes, history, compiled, blame) if self.check else compiled


def with_options(backend: Backend, given: Any, is_checked: bool) -> Backend:
    passes, is_lowered = passes_of(given), isinstance(backend, Pipeline)
    has_loops = isinstance(backend, Pipeline) and backend.target
    for level in LEVELS[1:]:
        if passes[level] and not (has_loops if level == "loops" else is_lowered):
            raise ValueError(
                f"this backend never reaches the level {level!r}, so those passes would not "
                f"run; use one of {', '.join(map(repr, target_names()))}"
            )
    is_plain = not (is_checked or any(passes.values()))
    return backend if is_plain else Experiment(backend, is_checked, **passes)


backends.WRAPPERS["options"] = with_options


def passes_of(given: Any) -> dict[str, tuple[Pass, ...]]:
    """The argument `passes=`, with a tuple for every level."""
    levels = ", ".join(map(repr, LEVELS))
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"passes must be a dict such as {{'aten': [my_pass]}}, not a "
            f"{type(given).__name__}; the levels are {levels}"
        )
    found: dict[str, tuple[Pass, ...]] = dict.fromkeys(LEVELS, ())
    for level, listed in (given or {}).items():
        if level not in LEVELS:
            raise ValueError(f"unknown level {level!r} in passes; the levels are {levels}")
        found[level] = tuple(listed) if isinstance(listed, list | tuple) else (listed,)
        for each in found[level]:
            if not callable(each):
                raise TypeError(f"a pass must be callable, not {type(each).__name__}")
    return found
