"""Backends: what turns a captured graph into something to call (Dynamo: `backends/`).

A backend is any callable `(torch.fx.GraphModule, example_inputs) -> callable`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from minidynamo.codegen import TARGETS, check_available, compile_graph
from minidynamo.lowering import lower

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]


def eager(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Run the graph as it was traced."""
    return graph.forward


def aten(graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Run the lowered graph unfused, which tells a fault of lowering from one of a kernel."""
    return lower(graph, example_inputs, lambda lowered: lowered.forward)


def generate(target: str, graph: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    """Lower the graph, fuse it, and generate kernels for a target."""
    compiler = functools.partial(compile_graph, target=target)
    return lower(graph, example_inputs, compiler)


BUILTIN: dict[str, Backend] = {
    **{target: functools.partial(generate, target) for target in TARGETS},
    "aten": aten,
    "eager": eager,
}
_registered: dict[str, Backend] = {}


def is_ours(backend: Backend) -> bool:
    """Whether a failure of it is a fault in minidynamo. The user's own errors are passed on."""
    return any(backend is each for each in BUILTIN.values())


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
