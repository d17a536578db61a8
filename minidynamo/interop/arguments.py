"""The arguments of `torch.compile` that are not ours, each in its nearest meaning here.

PyTorch: `torch.compile` in `torch/__init__.py`, and Inductor's `list_mode_options`.
"""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from minidynamo import api, backends
from minidynamo.cache.code_cache import all_caches
from minidynamo.cache.skip_rules import is_library
from minidynamo.compiled import wrap
from minidynamo.driver import Compiler
from minidynamo.errors import BackendUnavailableError
from minidynamo.plugins import TORCH_CONTROLS
from minidynamo.settings import config
from minidynamo.tensors import torch_private

BACKENDS: dict[str | None, str] = {
    None: "auto",
    **dict.fromkeys(("inductor", "minidynamo"), "auto"),
    **{f"minidynamo_{target}": target for target in ("numpy", "c", "triton")},
    **dict.fromkeys(("eager_debug", "eager_noexcept", "pre_dispatch_eager"), "eager"),
    **{f"aot_eager{end}": "aten" for end in ("", "_decomp_partition", "_default_partitioner")},
}

# What each mode makes of the default backend. We tune nothing, but C is our way to spend more time
# on compiling for faster kernels.
MODES = {
    "default": "auto",
    "reduce-overhead": "auto",
    "max-autotune": "c",
    "max-autotune-no-cudagraphs": "c",
    "lite": "aten",
}

# Inductor's options that ask for nothing but what we do anyway, if they have this value.
ALWAYS = {
    "fallback_random": True,
    "coordinate_descent_tuning": False,
    "epilogue_fusion": False,
    "freezing": False,
    "shape_padding": False,
    "trace.enabled": False,
    "trace.graph_diagram": False,
    "triton.cudagraphs": False,
}
OUR_OPTIONS = ("passes", "check")


def backend_for(name: Any) -> Any:
    """Our backend for a name of torch's, or what the user has registered with Dynamo."""
    if not isinstance(name, str | None):
        return None
    registered = torch_private.dynamo_backends().get(name)
    code = getattr(registered, "__code__", None)
    return BACKENDS.get(name) or (registered if code and not is_library(code.co_filename) else None)


def translate(
    backend: Any, /, *, mode: Any = None, options: Any = None, name: Any = None, **others: Any
) -> tuple[Any, dict[str, Any]]:
    """The backend that `mode` or `options` ask for, and what is left. A `name` is only a label."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict, not {type(options).__name__}")
    if mode is not None and options is not None:
        raise ValueError("give mode or options, not both")
    function = backends.find_backend(backend)
    if not backends.is_ours(function):  # As in torch.compile, they are the backend's to read.
        given = {"mode": None if mode == "default" else mode, "options": options}
        wanted = {key: value for key, value in given.items() if value}
        return (functools.partial(function, **wanted) if wanted else backend), others
    options = {str(key).replace("-", "_"): value for key, value in (options or {}).items()}
    others |= {key: options.pop(key) for key in OUR_OPTIONS if key in options}
    mode = "max-autotune" if options.pop("max_autotune", False) else mode
    for key, value in options.items():
        check_option(key, value)
    chosen = backend_for_mode("default" if mode is None else mode)
    return (chosen if function is backends.find_backend("auto") else backend), others


def check_option(key: str, value: Any) -> None:
    if key in ALWAYS and value != ALWAYS[key]:
        raise ValueError(
            f"options={{{key!r}: {value!r}}} has no counterpart: minidynamo always works as "
            f"Inductor does with {ALWAYS[key]}. Leave it out"
        )
    if key not in ALWAYS:
        valid = ", ".join(map(repr, ("max_autotune", *OUR_OPTIONS, *ALWAYS)))
        raise ValueError(f"the option {key!r} has no counterpart in minidynamo; use {valid}")


def backend_for_mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; use one of {', '.join(map(repr, MODES))}")
    return "auto" if MODES[mode] == "c" and not is_c_best() else MODES[mode]


def is_c_best() -> bool:
    """It makes no kernels for a GPU, and needs a C compiler."""
    try:
        return not torch.cuda.is_available() and bool(backends.find_backend("c"))
    except (BackendUnavailableError, ValueError):
        return False


def compile_like_torch(fn: Any, backend: Any, fullgraph: Any, dynamic: Any, /, **given: Any) -> Any:
    """`api.compile`, for a call with arguments that only `torch.compile` has."""
    fn = given.pop("model", None) if fn is None else fn
    again = functools.partial(
        api.compile, backend=backend, fullgraph=fullgraph, dynamic=dynamic, **given
    )
    is_disabled, is_isolated = given.pop("disable", False), given.pop("isolate_recompiles", False)
    limit = given.pop("recompile_limit", None)
    if limit is not None and (type(limit) is not int or limit < 1):
        raise ValueError(f"recompile_limit must be a positive int, not {limit!r}")
    for name in ("shapes_spec", "dynamic_shapes"):
        if given.pop(name, None) is not None:
            raise ValueError(f"{name}= has no counterpart: use dynamic= or mark_dynamic()")
    backend, given = translate(backend, **given)
    function = api.check_options(backend, fullgraph, dynamic, given)
    if fn is None:
        return again
    api.check_callable("compile", fn)
    if is_disabled:
        return fn
    if is_isolated or isinstance(backend, functools.partial):  # Nobody else keeps that alive.
        compiler = Compiler(lambda: function, fullgraph, dynamic)
    else:
        compiler = api.shared_compiler(function, fullgraph, dynamic)
    return wrap(fn, with_limit(compiler, limit) if limit else compiler, again)


class LimitedCompiler(Compiler):
    """Has a recompile limit of its own."""

    limit: int

    def __call__(self, *miss: Any) -> Any:
        with all_caches.lock, config.patch(recompile_limit=self.limit):  # No other thread compiles.
            return super().__call__(*miss)


_limited: weakref.WeakKeyDictionary[Compiler, dict[int, Compiler]] = weakref.WeakKeyDictionary()


def with_limit(compiler: Compiler, limit: int) -> Compiler:
    limited = LimitedCompiler(compiler.backend, compiler.fullgraph, compiler.dynamic)
    limited.limit = limit
    return _limited.setdefault(compiler, {}).setdefault(limit, limited)


TORCH_CONTROLS.update(compile=compile_like_torch, options=translate, backends=backend_for)
