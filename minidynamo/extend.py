"""Teach minidynamo from outside: rules for ops, primitives, handlers, or a whole plug-in.

These add to the tables that the package itself fills. docs/extending.md has an example of each.
What is registered applies to all that is compiled afterwards.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from minidynamo import plugins
from minidynamo.api import reset
from minidynamo.codegen.fusion import default_policy as default_fusion_policy
from minidynamo.codegen.loops import Kernel, Statement
from minidynamo.codegen.values import Unsupported, Value, apply, reduce, squeeze, where
from minidynamo.lowering import lower
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.values import Constant

call = Frame.apply

# ruff: noqa: F822
__all__ = [
    "Constant",
    "Frame",
    "Kernel",
    "Statement",
    "Unsupported",
    "Value",
    "apply",
    "call",
    "decomposes",
    "default_fusion_policy",
    "elementwise",
    "lower",
    "opcode",
    "opcodes",
    "primitive",
    "reduce",
    "rewrite",
    "squeeze",
    "tables",
    "temporarily",
    "where",
]


def __getattr__(name: str) -> Any:
    """The rest of `__all__` comes from a plug-in."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if found := plugins.NAMES.find(name):
        return found
    raise AttributeError(f"extend.{name} belongs to a plug-in that has been deleted")


def __dir__() -> list[str]:
    return __all__


def tables() -> dict[str, plugins.Table]:
    """Every table, by its name, with the entries of all plug-ins."""
    for folder in filter(plugins.is_present, plugins.PLUGINS):
        for module in plugins.PLUGINS[folder]:
            importlib.import_module(f"minidynamo.{folder}.{module}")
    return dict(plugins.TABLES)


@contextlib.contextmanager
def temporarily() -> Iterator[None]:
    """Undo the changes to tables that are made inside the block, and forget all compiled code."""
    # A plug-in registers only once, so none may be left to load inside the block.
    saved = [(each, dict(each)) for each in tables().values()]
    reset()
    try:
        yield
    finally:
        for table, entries in saved:
            for key in table.keys() - entries.keys():
                del table[key]
            table.update(entries)
        reset()
