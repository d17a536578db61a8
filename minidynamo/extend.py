"""Teach minidynamo from outside: rules for ops, primitives, targets, handlers, or a plug-in.

These add to the tables that the package itself fills. docs/extending.md has an example of each.
What is registered applies to all that is compiled afterwards.
"""

from typing import Any

from minidynamo import plugins
from minidynamo.codegen.fusion import default_policy as default_fusion_policy
from minidynamo.codegen.loops import Kernel, Statement
from minidynamo.codegen.ops import FOLDS
from minidynamo.codegen.values import Unsupported, Value, apply, reduce, squeeze, where
from minidynamo.lowering import lower
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.values import Constant

call = Frame.apply

# ruff: noqa: F822
__all__ = [
    "FOLDS",
    "Constant",
    "Frame",
    "Kernel",
    "Statement",
    "Unsupported",
    "Value",
    "apply",
    "call",
    "conformance",
    "decomposes",
    "default_fusion_policy",
    "elementwise",
    "flat",
    "lower",
    "opcode",
    "opcodes",
    "primitive",
    "reduce",
    "register_target",
    "replace_pattern",
    "rewrite",
    "spell",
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
