"""`compile`, `disable`, `reset` and `stats`."""

import functools
import operator
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from minidynamo import events
from minidynamo.backends import Backend, Wrapped, find_backend, with_options
from minidynamo.cache.code_cache import all_caches
from minidynamo.compiled import wrap
from minidynamo.driver import Compiler
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import Fallback, FrameCompiled, GraphBreak, GraphCaptured, Recompiled
from minidynamo.plugins import TORCH_CONTROLS
from minidynamo.tracer.frame import long_loops

_compilers: dict[Any, Compiler] = {}


def compile(
    fn_or_module: Any = None,
    *,
    backend: str | Backend = "auto",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    passes: Mapping[str, Any] | None = None,
    check: bool = False,
    **of_torch: Any,
) -> Any:
    """Compile a function, method or `nn.Module`. Without one, return a decorator.

    Nothing happens until the first call. `backend` is a name from `list_backends()`, or a callable
    `(graph_module, example_inputs) -> callable`. With `fullgraph`, a graph break is an error.
    `dynamic` says which sizes are symbolic: those that change (None), all (True) or none (False).
    `passes` maps levels, such as "forward" and "aten", to functions that edit what is compiled.
    With `check`, each call is compared with eager, and a difference raises `CheckError`.
    The other arguments of `torch.compile`, such as `mode`, `options` and `disable`, work too.
    """
    extras: dict[str, Any] = {"passes": passes, "check": check} | of_torch
    if of_torch and (like_torch := TORCH_CONTROLS.find("compile")):
        return like_torch(fn_or_module, backend, fullgraph, dynamic, **extras)
    function = check_options(backend, fullgraph, dynamic, extras)
    extras["passes"] = function.passes if isinstance(function, Wrapped) else None  # a copy
    again = functools.partial(
        compile, backend=backend, fullgraph=fullgraph, dynamic=dynamic, **extras
    )
    if fn_or_module is None:
        return again
    check_callable("compile", fn_or_module)
    return wrap(fn_or_module, shared_compiler(function, fullgraph, dynamic), again)


def check_options(backend: Any, fullgraph: Any, dynamic: Any, others: dict[str, Any]) -> Backend:
    """The backend to call, with the `passes` and `check` among the `others` built in."""
    if others.keys() - {"passes", "check"} and (translate := TORCH_CONTROLS.find("options")):
        backend, others = translate(backend, **others)
    if unknown := [name for name in others if name not in ("passes", "check")]:
        raise TypeError(
            f"unknown option {', '.join(map(repr, unknown))}; "
            "the options are backend, fullgraph, dynamic, passes and check, and torch.compile's"
        )
    check = others.get("check", False)
    for name, value in (("fullgraph", fullgraph), ("check", check)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    return with_options(find_backend(backend), others.get("passes"), check)


def check_callable(caller: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(
            f"{caller}() takes a callable: a function, a method or an nn.Module, "
            f"not {type(fn).__name__}"
        )


def shared_compiler(backend: Backend, fullgraph: bool, dynamic: bool | None) -> Compiler:
    """The one compiler for these options, so that like functions and modules share their code.

    It holds the user's backend and passes weakly, and is forgotten when one of them dies.
    """
    identity = backend.map(identity_of) if isinstance(backend, Wrapped) else identity_of(backend)
    key = (identity, fullgraph, dynamic)
    if known := _compilers.get(key):
        return known

    def weakly(function: Any) -> Any:
        kind = weakref.WeakMethod if isinstance(function, types.MethodType) else weakref.ref
        return kind(function, lambda _, forget=_compilers.pop: forget(key, None))  # type: ignore[misc]

    try:
        if isinstance(backend, Wrapped):
            reference = functools.partial(backend.map(weakly).map, operator.call)
        else:
            reference = weakly(backend)
    except TypeError:  # One of them cannot be weakly referred to.
        return Compiler(lambda: backend, fullgraph, dynamic)
    return _compilers.setdefault(key, Compiler(reference, fullgraph, dynamic))


def identity_of(function: Any) -> object:
    """A bound method is a new object each time that it is named."""
    is_method = isinstance(function, types.MethodType)
    return (id(function.__self__), id(function.__func__)) if is_method else id(function)


def disable(fn: Callable[..., Any] | None = None) -> Any:
    """Never compile `fn`, nor what it calls. Calling it is a graph break. Also a decorator."""
    if fn is None:
        return disable
    check_callable("disable", fn)
    return wrap(fn, None, disable)


def reset() -> None:
    """Forget all compiled code, and set the counts of `stats()` to zero."""
    for site in list(all_caches):
        site.clear()
    for compiler in list(_compilers.values()):
        compiler.reset()
    long_loops.clear()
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
