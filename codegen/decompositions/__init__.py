"""ATen ops as primitives, with every cast explicit (Inductor: `lowering.py`, `decomposition.py`).

To teach the code generator an op, add a rule to one of these modules. An op without a rule, or
whose rule raises `Unsupported`, stays a call to ATen. Plug-ins have more rules.
"""

from minidynamo.codegen.decompositions import arithmetic, movement, reductions
from minidynamo.codegen.decompositions.rules import RULES, Checked, decomposes, elementwise
