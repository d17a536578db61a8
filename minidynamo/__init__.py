"""A readable, from-scratch reimplementation of `torch.compile`.

Start with `driver.py`, which is the whole pipeline in order, or with docs/architecture.md.
"""

import gc
import importlib
import os
from typing import Any

# Importing makes no garbage, but enough objects to set off a collection of all of torch's, which
# would take as long as the import itself.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from minidynamo.cpython.version import require_runtime

    require_runtime()

    from minidynamo import plugins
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
    from minidynamo.settings import config
finally:
    if _was_collecting:
        gc.enable()


def __getattr__(name: str) -> Any:
    """The rest of `__all__` is loaded on first use: compiling needs none of it."""
    if name not in __all__ and name != "load_ipython_extension":  # For `%load_ext minidynamo`.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "extend":
        return importlib.import_module("minidynamo.extend")
    if found := plugins.NAMES.find(name):
        return globals().setdefault(name, found)
    raise AttributeError(f"minidynamo.{name} belongs to a plug-in that has been deleted")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if os.environ.get("MINIDYNAMO_LOGS"):
    plugins.NAMES.find("set_logs")  # Its module reads the variable.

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
