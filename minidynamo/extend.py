"""Teach minidynamo from outside: rules for ops, primitives, handlers, or a whole plug-in.

These add to the tables that the package itself fills. docs/extending.md has an example of each.
What is registered applies to all that is compiled afterwards.
"""

from typing import Any

from minidynamo import plugins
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
