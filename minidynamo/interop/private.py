"""Where Dynamo keeps what the user has told it. Nothing here imports it, or changes it.

When a new release of torch moves one of these, this is the file to mend, with `torch_stance` in
runtime/hook.c. The tests of this folder set each through torch's own functions.
"""

import sys
from collections.abc import Collection, Mapping
from typing import Any

DYNAMIC_MARKS = (
    "_dynamo_dynamic_indices",
    "_dynamo_weak_dynamic_indices",
    "_dynamo_unbacked_indices",
)
STATIC_MARK = "_dynamo_static_indices"
CONSTANT_MARK = "_dynamo_marked_constant"


def global_of(module: str, name: str) -> Any:
    """None if that module of Dynamo's has not been imported."""
    return getattr(sys.modules.get(f"torch._dynamo.{module}"), name, None)


def stance() -> Any:
    """It has the name in `stance`, and what `force_backend` gave in `backend`."""
    return global_of("eval_frame", "_stance")


def ids_allowed_in_graph() -> Collection[int]:
    return getattr(global_of("trace_rules", "_allowed_callable_ids"), "function_ids", None) or ()


def registered_backends() -> Mapping[Any, Any]:
    return global_of("backends.registry", "_COMPILER_FNS") or {}
