"""ATen ops as primitives, with every cast explicit (Inductor: `lowering.py`, `decomposition.py`).

To teach the code generator an op, add a rule to one of these modules. An op without a rule, or
whose rule raises `Unsupported`, stays a call to ATen.
"""

from minidynamo.codegen.decompositions import (
    activations,  # noqa: F401
    arithmetic,  # noqa: F401
    movement,  # noqa: F401
    reductions,  # noqa: F401
)
from minidynamo.codegen.decompositions.rules import RULES, Checked, decomposes, elementwise
from minidynamo.nn import (
    losses,  # noqa: F401
    normalizations,  # noqa: F401
)

__all__ = ["RULES", "Checked", "decomposes", "elementwise"]
