"""A readable, from-scratch reimplementation of `torch.compile`.

Start with `driver.py`, which is the whole pipeline in order, or with docs/architecture.md.
"""

from minidynamo.cpython.version import require_runtime

require_runtime()

from minidynamo.api import Stats, compile, disable, reset, stats
from minidynamo.backends import list_backends, register_backend
from minidynamo.errors import (
    BackendUnavailableError,
    FallbackWarning,
    GraphBreakError,
    InternalError,
    MinidynamoError,
    RecompileLimitWarning,
)
from minidynamo.markers import allow_in_graph, graph_break, is_compiling, mark_dynamic
from minidynamo.settings import config
from minidynamo.views.explanation import Explanation, explain
from minidynamo.views.logs import set_logs

__version__ = "0.1.0"

__all__ = [
    "BackendUnavailableError",
    "Explanation",
    "FallbackWarning",
    "GraphBreakError",
    "InternalError",
    "MinidynamoError",
    "RecompileLimitWarning",
    "Stats",
    "allow_in_graph",
    "compile",
    "config",
    "disable",
    "explain",
    "graph_break",
    "is_compiling",
    "list_backends",
    "mark_dynamic",
    "register_backend",
    "reset",
    "set_logs",
    "stats",
]
