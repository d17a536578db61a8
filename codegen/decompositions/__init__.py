"""ATen ops as primitives, with every cast explicit (Inductor: `lowering.py`, `decomposition.py`).

To teach the code generator an op, add a rule to one of these modules. An op without a rule, or
whose rule raises `Unsupported`, stays a call to ATen.
"""

from minidynamo.codegen.decompositions import (  # noqa: F401 (they fill the table)
    activations,
    arithmetic,
    losses,
    movement,
    normalizations,
    reductions,
)
from minidynamo.codegen.decompositions.rules import RULES, Checked, decomposes, elementwise

__all__ = ["RULES", "Checked", "decomposes", "elementwise"]
