"""Backends: what turns a captured graph into something to call (Dynamo: `backends/`).

A backend is any callable `(torch.fx.GraphModule, example_inputs) -> callable`.
"""

import abc
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from minidynamo import settings
from minidynamo.codegen import check_available, compile_graph, target_names
from minidynamo.errors import BackendUnavailableError
from minidynamo.lowering import lower
from minidynamo.plugins import TORCH_CONTROLS, Table

Function = Callable[..., Any]
Backend = Callable[[GraphModule, list[Any]], Function]


@dataclass(frozen=True)
class Pipeline:
    """Our own backend: lower the graph to ATen ops, then generate kernels for a target."""

    target: str | None
    """Without one, the lowered graphs run unfused, which tells a fault of lowering from one of a
    kernel."""

    def __call__(self, graph: GraphModule, example_inputs: list[Any]) -> Function:
        switches = settings.switches()

        def generate(aten: GraphModule) -> Function:
            with settings.pinned(switches):  # A backward graph comes later, on its first use.
                return compile_graph(aten, self.target) if self.target else aten.forward

        if other := compiler_for(graph):
            return other.compile(graph, self.target, functools.partial(lower, compiler=generate))
        return lower(graph, example_inputs, generate)


def eager(graph: GraphModule, example_inputs: list[Any]) -> Function:
    """Run the graph as it was traced."""
    other = compiler_for(graph)
    return other.as_traced(graph) if other else graph.forward


class GraphCompiler(NamedTuple):
    """Takes over the graphs that have calls of another library than torch."""

    owns: Callable[[Node], bool]
    """Whether a node is one of those calls."""
    compile: Callable[..., Function]
    """`(graph, target, backend for the torch calls)`. Loop passes are in `meta["edit_kernel"]`."""
    as_traced: Callable[[GraphModule], Function]
    already_shown: Callable[[], AbstractContextManager[list[Any]]]
    """In it a failed graph runs again. It lists the warnings, which are not to be shown twice."""
    savings: Callable[[list[Node], dict[str, Any]], dict[Node, float]] | None = None
    """Given some nodes and the graph's constants, the nanoseconds that the default would save."""


GRAPH_COMPILERS: Table[str, GraphCompiler] = Table("graph compilers")
"""By library. Whoever taught the tracer to record its calls also says how they are compiled."""


def compiler_for(graph: GraphModule) -> GraphCompiler | None:
    owners = (each for each in GRAPH_COMPILERS.values() if any(map(each.owns, graph.graph.nodes)))
    return next(owners, None)


class Wrapped(abc.ABC):
    """A backend with the options `passes` and `check` around it."""

    backend: Backend
    passes: Any

    @abc.abstractmethod
    def map(self, change: Function) -> Any:
        """The same with `change(each)` for the backend and for each pass."""


WRAPPERS: Table[str, Function] = Table("backend wrappers")
"""Under "options", what makes a `Wrapped` of `(backend, passes, check)` as the user gave them.
Under "sizes", what calls a backend of the user's on a graph with symbols: see foreign.py."""


def with_options(backend: Backend, passes: Any, check: bool) -> Backend:
    if passes in (None, {"torch": (), "aten": (), "loops": ()}) and not check:  # As in a pickle.
        return backend
    if wrap := WRAPPERS.find("options"):
        return wrap(backend, passes, check)
    raise BackendUnavailableError("passes= and check= need a plug-in that has been deleted")


BUILTIN: dict[str, Backend] = {"aten": Pipeline(None), "eager": eager}
"""Besides these, each target is a backend."""
_pipeline_for = functools.cache(Pipeline)  # Compiled code is shared by the identity of its backend.
DEFAULT = _pipeline_for("auto")
REGISTERED: Table[str, Backend] = Table("backends")
"""What `register_backend` has given a name."""


def is_ours(backend: Backend) -> bool:
    """Whether a failure of it is a fault in minidynamo. The user's own errors are passed on."""
    inner = backend.backend if isinstance(backend, Wrapped) else backend
    return isinstance(inner, Pipeline) or inner is BUILTIN["eager"]


def list_backends() -> list[str]:
    """The names that `compile(backend=...)` accepts."""
    return sorted({*target_names(), *BUILTIN, *REGISTERED})


def register_backend(fn: Backend | None = None, *, name: str | None = None) -> Any:
    """Give a backend a name, by default its own. Also a decorator."""
    if fn is None:
        return functools.partial(register_backend, name=name)
    if not callable(fn):
        raise TypeError(f"a backend must be callable, not {type(fn).__name__}")
    name = getattr(fn, "__name__", None) if name is None else name
    if not isinstance(name, str) or not name:
        raise TypeError("register_backend() needs name=, a string, for this callable")
    if name in (*target_names(), *BUILTIN):
        raise ValueError(f"{name!r} is the name of a built-in backend; choose another")
    REGISTERED[name] = fn
    return fn


def find_backend(backend: str | Backend) -> Backend:
    if callable(backend):
        return backend
    if isinstance(backend, str) and backend in target_names():
        check_available(backend)
        return _pipeline_for(backend)
    if isinstance(backend, str) and backend in BUILTIN | REGISTERED:
        return (BUILTIN | REGISTERED)[backend]
    if (name_in_torch := TORCH_CONTROLS.find("backends")) and (other := name_in_torch(backend)):
        return find_backend(other)
    names = ", ".join(map(repr, list_backends()))
    valid = f"use one of {names}, or a callable (graph_module, example_inputs) -> callable"
    if isinstance(backend, str):
        raise ValueError(f"unknown backend {backend!r}; {valid}")
    raise TypeError(f"a backend cannot be of type {type(backend).__name__}; {valid}")
