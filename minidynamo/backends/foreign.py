"""A backend of the user's, on a graph with symbolic sizes or numbers.

It is handed real inputs. If it records the graph by running it, as `make_fx`, `jit.trace` and
AOTAutograd do, what it returns is only right for their sizes and numbers. So we watch for that,
and call such a backend again for each. (Dynamo hands over fake tensors with its symbols instead.)
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy
import torch
from torch.fx import GraphModule

from minidynamo.cache import fallbacks
from minidynamo.cache.code_cache import all_caches
from minidynamo.errors import RecompileLimitWarning
from minidynamo.lowering.graphs import copy_of
from minidynamo.settings import config
from minidynamo.tensors import torch_private

Function = Callable[..., Any]
# Compiled code must not keep a backend alive, so it holds a function that gives it.
WeakBackend = Callable[[], Any]


def compile_graph(backend: WeakBackend, graph: GraphModule, inputs: list[Any]) -> Function:
    has_numbers = not all(isinstance(each, torch.Tensor | numpy.ndarray) for each in inputs)
    if has_numbers or graph.meta["fake_mode"].shape_env.symbols:
        return ForEachSize(backend, graph, inputs)
    return call_backend(backend, graph, inputs)


def call_backend(backend: WeakBackend, graph: GraphModule, inputs: list[Any]) -> Function:
    compiled = backend()(graph, inputs)
    if not callable(compiled):
        raise TypeError(f"a backend must return a callable, not {type(compiled).__name__}")
    return compiled


class ForEachSize:
    """Calls what the backend returned, on all sizes if that is safe."""

    def __init__(self, backend: WeakBackend, graph: GraphModule, inputs: list[Any]) -> None:
        self.backend, self.graph = backend, copy_of(graph)  # The backend may edit its own.
        self.first_sizes = sizes_of(inputs)
        with Lookout() as lookout:
            self.by_sizes = {self.first_sizes: call_backend(backend, graph, inputs)}
        self.is_under_watch = not lookout.saw_recording
        self.for_all_sizes: Function | None = None
        self.has_warned = False

    def __call__(self, *inputs: Any) -> Any:
        if self.for_all_sizes is not None:
            return self.for_all_sizes(*inputs)
        sizes = sizes_of(inputs)
        if self.is_under_watch and sizes == self.first_sizes:
            return self.first_call(self.by_sizes[sizes], inputs)
        if sizes not in self.by_sizes:
            if len(self.by_sizes) >= config.recompile_limit:
                return self.past_the_limit(inputs)
            with all_caches.lock:
                graph = copy_of(self.graph)
                self.by_sizes[sizes] = call_backend(self.backend, graph, list(inputs))
        return self.by_sizes[sizes](*inputs)

    def first_call(self, compiled: Function, inputs: Sequence[Any]) -> Any:
        """A backend may put off its work until now."""
        try:
            with Lookout() as lookout:
                results = compiled(*inputs)
        finally:
            self.is_under_watch &= not lookout.saw_recording
        if self.is_under_watch:
            self.for_all_sizes = compiled
        return results

    def past_the_limit(self, inputs: Sequence[Any]) -> Any:
        if not self.has_warned:
            self.has_warned = True
            fallbacks.warn(
                "The backend records a graph for one set of sizes and numbers at a time, and has "
                f"reached config.recompile_limit ({config.recompile_limit}). For other ones, the "
                "graph runs as it was traced.",
                RecompileLimitWarning,
            )
        return self.graph.forward(*inputs)


def sizes_of(inputs: Sequence[Any]) -> Hashable:
    def describe(value: Any) -> Hashable:
        if isinstance(value, torch.Tensor):
            return value.shape, value.stride()
        return (value.shape, value.strides) if isinstance(value, numpy.ndarray) else repr(value)

    return tuple(map(describe, inputs))


class Lookout(torch.overrides.TorchFunctionMode):
    """Sees each call of torch, from the graph or any copy of it, and whether it is recorded."""

    saw_recording = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.saw_recording and not torch.compiler.is_dynamo_compiling():
            self.saw_recording = is_recorded(args)
        return function(*args, **(kwargs or {}))


def is_recorded(args: Sequence[Any]) -> bool:
    """Our own lowering records too, for a backend that delegates to it, but keeps the symbols."""
    tensors = (each for each in args if isinstance(each, torch.Tensor))
    subclassed = [each for each in tensors if type(each) not in (torch.Tensor, torch.nn.Parameter)]
    recorders = (*torch_private.dispatch_modes(), *subclassed)
    return torch.jit.is_tracing() or any(
        not type(each).__module__.startswith("minidynamo.") for each in recorders
    )
