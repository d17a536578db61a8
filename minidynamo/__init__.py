"""A readable, from-scratch reimplementation of `torch.compile`.

Start with `driver.py`, which is the whole pipeline in order, or with docs/architecture.md.
"""

import gc
import importlib
import os
from typing import TYPE_CHECKING

# Importing makes no garbage, but enough objects to set off a collection of all of torch's, which
# would take as long as the import itself.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from minidynamo.cpython.version import require_runtime

    require_runtime()

    from minidynamo.api import Stats, compile, disable, reset, stats
    from minidynamo.backends import list_backends, register_backend
    from minidynamo.errors import (
        BackendUnavailableError,
        CheckError,
        ExtensionError,
        FallbackWarning,
        GraphBreakError,
        InternalError,
        MinidynamoError,
        RecompileLimitWarning,
    )
    from minidynamo.markers import allow_in_graph, graph_break, is_compiling, mark_dynamic
    from minidynamo.research.user_guards import depends_on, guard
    from minidynamo.settings import config
finally:
    if _was_collecting:
        gc.enable()

# These load on first use, each from its module: compiling needs none of them.
_LAZY = {
    "Explanation": "views.explanation",
    "dump": "views.dump",
    "explain": "views.explanation",
    "get_backend": "interop",
    "set_logs": "views.logs",
    "watch": "views.explanation",
}

if TYPE_CHECKING:
    from minidynamo import extend
    from minidynamo.interop import get_backend
    from minidynamo.views.dump import dump
    from minidynamo.views.explanation import Explanation, explain, watch
    from minidynamo.views.logs import set_logs
else:

    def __getattr__(name: str) -> object:
        if name == "extend":
            return importlib.import_module("minidynamo.extend")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LAZY[name]}")
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


if os.environ.get("MINIDYNAMO_LOGS"):
    importlib.import_module("minidynamo.views.logs")

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailableError",
    "CheckError",
    "Explanation",
    "ExtensionError",
    "FallbackWarning",
    "GraphBreakError",
    "InternalError",
    "MinidynamoError",
    "RecompileLimitWarning",
    "Stats",
    "allow_in_graph",
    "compile",
    "config",
    "depends_on",
    "disable",
    "dump",
    "explain",
    "extend",
    "get_backend",
    "graph_break",
    "guard",
    "is_compiling",
    "list_backends",
    "mark_dynamic",
    "register_backend",
    "reset",
    "set_logs",
    "stats",
    "watch",
]
