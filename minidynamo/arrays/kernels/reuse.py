"""Let a NumPy call that is not fused write into an operand that nothing needs any more.

In `a * b + c` NumPy does that itself, when it sees that nobody holds the product. A graph gives
each value a name, and so would be slower than the code that it was traced from.
"""

from typing import Any

import numpy as np
from torch import fx

from minidynamo.arrays.fake_array import FakeArray
from minidynamo.arrays.kernels.layouts import Layouts, example_of
from minidynamo.arrays.kernels.rules import ufunc_of

LARGE = 2**16
"""Below this many bytes, a new array costs less than the keyword."""


def reuse_temporaries(graph: fx.Graph) -> bool:
    """Returns whether anything has changed."""
    layouts, has_changed = Layouts(graph), False
    for node in graph.nodes:
        ufunc: Any = ufunc_of(node.target)
        result = example_of(node)
        # `**` is not always `np.power`, and a tensor has operators of its own.
        if ufunc in (None, np.power) or ufunc.signature or node.kwargs or node.meta.get("written"):
            continue
        if not isinstance(result, FakeArray) or result.nbytes < LARGE:
            continue
        if not all(each in layouts for each in node.all_input_nodes):
            continue
        for operand in node.all_input_nodes:
            old, layout = example_of(operand), layouts[operand]
            is_own = layout.is_private and layout.maker is operand and old.writeable
            if old.is_like(result) and is_own and len(operand.users) == 1:
                node.target, node.kwargs, has_changed = ufunc, {"out": operand}, True
                break
    return has_changed
