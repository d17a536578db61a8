"""Notice a backend that records a graph by running it, and call it again for each size.

Any other backend keeps its one graph with symbolic sizes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from minidynamo.backends import WRAPPERS, Function
from minidynamo.backends.foreign import WeakBackend, call_backend, sizes_of
from minidynamo.cache import fallbacks
from minidynamo.cache.code_cache import all_caches
from minidynamo.errors import RecompileLimitWarning
from minidynamo.lowering.graphs import copy_of
from minidynamo.settings import config
from minidynamo.tensors import torch_private


class ForEachSize:
    """Calls what the backend returned, on all sizes if that is safe."""

    def __init__(self, backend: WeakBackend, graph: GraphModule, inputs: list[Any]) -> None:
        self.backend, self.graph = backend, copy_of(graph)  # The backend may edit its own.
        self.first_sizes, self.lookout = sizes_of(inputs), Lookout()
        with self.lookout:
            self.by_sizes = {self.first_sizes: call_backend(backend, graph, inputs)}
        self.for_all_sizes: Function | None = None
        self.has_warned = False

    def __call__(self, *inputs: Any) -> Any:
        if self.for_all_sizes is not None:
            return self.for_all_sizes(*inputs)
        sizes = sizes_of(inputs)
        if sizes == self.first_sizes and not self.lookout.saw_recording:
            with self.lookout:  # A backend may put off its work until now.
                results = self.by_sizes[sizes](*inputs)
            self.for_all_sizes = None if self.lookout.saw_recording else self.by_sizes[sizes]
            return results
        if sizes not in self.by_sizes:
            if len(self.by_sizes) >= config.recompile_limit:
                return self.past_the_limit(inputs)
            with all_caches.lock:
                graph = copy_of(self.graph)
                self.by_sizes[sizes] = call_backend(self.backend, graph, list(inputs))
        return self.by_sizes[sizes](*inputs)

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


WRAPPERS["sizes"] = ForEachSize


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
