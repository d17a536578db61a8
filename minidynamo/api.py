"""`compile`, `disable`, `reset` and `stats`."""

import functools
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minidynamo import events
from minidynamo.backends import Backend, find_backend
from minidynamo.compiled import wrap
from minidynamo.driver import Compiler
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import Fallback, FrameCompiled, GraphBreak, GraphCaptured, Recompiled
from minidynamo.rewrite.sites import all_sites

_compilers: weakref.WeakKeyDictionary[Backend, dict[Any, Compiler]] = weakref.WeakKeyDictionary()


def compile(
    fn_or_module: Any = None,
    *,
    backend: str | Backend = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    **unknown: Any,
) -> Any:
    """Compile a function, method or `nn.Module`. Without one, return a decorator.

    Nothing happens until the first call. `backend` is a name from `list_backends()`, or a callable
    `(graph_module, example_inputs) -> callable`. With `fullgraph`, a graph break is an error.
    `dynamic` says which sizes are symbolic: those that change (None), all (True) or none (False).
    """
    function = check_options(backend, fullgraph, dynamic, unknown)
    again = functools.partial(compile, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
    if fn_or_module is None:
        return again
    check_callable("compile", fn_or_module)
    return wrap(fn_or_module, shared_compiler(function, fullgraph, dynamic), again)


def check_options(backend: Any, fullgraph: Any, dynamic: Any, unknown: dict[str, Any]) -> Backend:
    if unknown:
        names = ", ".join(map(repr, unknown))
        raise TypeError(f"unknown option {names}; the options are backend, fullgraph and dynamic")
    if not isinstance(fullgraph, bool):
        raise TypeError(f"fullgraph must be True or False, not {fullgraph!r}")
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    return find_backend(backend)


def check_callable(caller: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(
            f"{caller}() takes a callable: a function, a method or an nn.Module, "
            f"not {type(fn).__name__}"
        )


def shared_compiler(backend: Backend, fullgraph: bool, dynamic: bool | None) -> Compiler:
    """The one compiler for these options, so that like functions and modules share their code."""
    is_method = isinstance(backend, types.MethodType)  # A new object each time it is named.
    try:
        known = _compilers.setdefault(backend, {})
        reference: Any = (weakref.WeakMethod if is_method else weakref.ref)(backend)
    except TypeError:  # It can be neither hashed nor weakly referred to.
        return Compiler(lambda: backend, fullgraph, dynamic)
    shared = known.get((fullgraph, dynamic))
    if shared is None or not (is_method or shared.backend() is backend):
        shared = known[fullgraph, dynamic] = Compiler(reference, fullgraph, dynamic)
    return shared


def disable(fn: Callable[..., Any] | None = None) -> Any:
    """Never compile `fn`, nor what it calls. Calling it is a graph break. Also a decorator."""
    if fn is None:
        return disable
    check_callable("disable", fn)
    return wrap(fn, None, disable)


def reset() -> None:
    """Forget all compiled code, and set the counts of `stats()` to zero."""
    for site in list(all_sites):
        site.clear()
    for known in list(_compilers.values()):
        for compiler in known.values():
            compiler.reset()
    events.counts.clear()


@dataclass(frozen=True)
class Stats:
    frames: int
    """Cache entries compiled, for functions and for resume points."""
    graphs: int
    graph_breaks: int
    recompiles: int
    kernels: int
    fallbacks: int
    """Frames left uncompiled after a fault in minidynamo, or past the recompile limit."""


def stats() -> Stats:
    """What has been compiled in this process since the last `reset()`."""
    kinds = (FrameCompiled, GraphCaptured, GraphBreak, Recompiled, KernelGenerated, Fallback)
    return Stats(*(events.counts[kind] for kind in kinds))
