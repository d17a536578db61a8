"""`torch.compiler.set_stance` (Dynamo: `_callback_from_stance` in `eval_frame.py`).

Two stances change what a cached call does. runtime/hook.c notices those, and asks `under_stance`
what to call. The others only matter on a miss, and so cost a cached call nothing.
"""

from typing import Any

from minidynamo import _runtime, api, backends
from minidynamo._runtime import Hooked
from minidynamo.cache import recompiles, skip_rules
from minidynamo.cache.code_cache import CacheEntry
from minidynamo.cache.requests import CompileRequest
from minidynamo.driver import Compiler
from minidynamo.errors import MinidynamoError
from minidynamo.plugins import TORCH_CONTROLS
from minidynamo.tensors import torch_private


class StanceError(MinidynamoError, RuntimeError):
    """A RuntimeError, as torch.compile raises in its place."""


def under_stance(hooked: Hooked, stance: Any) -> Hooked | None:
    """What to call in the place of `hooked`, or None if this stance changes no cached call."""
    if stance.stance == "force_eager":
        return Hooked(hooked._function, None, None, None)
    if stance.backend is not None:
        return with_backend(hooked, stance.backend)
    return None


def with_backend(hooked: Hooked, backend: Any) -> Hooked:
    match hooked._compiler:
        case Compiler(fullgraph=fullgraph, dynamic=dynamic):
            other = api.shared_compiler(backends.find_backend(backend), fullgraph, dynamic)
            return Hooked(hooked._function, other, other.key, hooked._root_code)
        case (plain_call, compiled_call, forward):  # A method of a compiled module.
            awaited = plain_call, compiled_call, with_backend(forward, backend)
            return Hooked(hooked._function, awaited, None, None)
    return hooked


def on_miss(request: CompileRequest) -> CacheEntry | None:
    """The entry to run if the stance is against compiling now."""
    stance = getattr(torch_private.dynamo_stance(), "stance", "default")
    if stance in ("default", "force_eager"):  # The latter may be set while a compiled call runs.
        return None if stance == "default" else just_this_once(request)
    if not (request.is_requested or skip_rules.may_touch_tensors(request.function, request.values)):
        return None
    if stance not in ON_MISS:
        names = ", ".join(map(repr, ("default", "force_eager", *ON_MISS)))
        raise StanceError(f"unknown stance {stance!r}; use {names}")
    return ON_MISS[stance](request)


def just_this_once(request: CompileRequest) -> CacheEntry:
    """Run the frame and its callees uncompiled, and leave no trace of that in the cache."""
    entry = request.give_up("of torch.compiler.set_stance", lambda: _runtime.RUN_UNHOOKED)
    request.cache.all_entries.remove(entry)
    request.cache.refresh()
    return entry


def fail(request: CompileRequest) -> CacheEntry:
    if entry := recompiles.find_fit(request):
        return entry
    changes = f" What has changed: {', '.join(request.causes)}" if request.causes else ""
    raise StanceError(
        f"{recompiles.subject_of(request)} has no compiled version that fits this call, and the "
        f"stance is 'fail_on_recompile'.{changes}"
    )


def eager_at_first(request: CompileRequest) -> CacheEntry | None:
    """The first call is only traced. So the second knows which sizes change, and compiles once."""
    history = request.history()
    if request.earlier or "a first call" in history:
        return None
    history["a first call"] = set()
    with request.recording():
        request.compiler.trace(request)
    return just_this_once(request)


ON_MISS = {
    "eager_on_recompile": just_this_once,
    "fail_on_recompile": fail,
    "eager_then_compile": eager_at_first,
    "aot_eager_then_compile": eager_at_first,
}

TORCH_CONTROLS.update(stances=under_stance, misses=on_miss)
