"""Let a NumPy call that is not fused write into an operand that nothing needs any more.

In `a * b + c` NumPy does that itself, when it sees that nobody holds the product. A graph gives
each value a name, and so would be slower than the code that it was traced from.
"""

import operator
from typing import Any

import numpy as np
from torch import fx

from minidynamo.arrays.fake_array import PrivateStorage
from minidynamo.arrays.kernels.layouts import example_of, is_array
from minidynamo.arrays.kernels.rules import ufunc_of
from minidynamo.tensors.numbers import SYMBOLIC

LARGE = 2**16
"""Below this many bytes, a new array costs less than the keyword."""


def reuse_temporaries(graph: fx.Graph) -> bool:
    """Returns whether anything has changed."""
    makers, has_changed = {}, False
    for node in filter(is_array, graph.nodes):
        ufunc: Any = ufunc_of(node.target)
        result = example_of(node)
        if result.storage not in makers:
            is_own = isinstance(result.storage, PrivateStorage) and node.op != "placeholder"
            makers[result.storage] = node if is_own and result.writeable else None
        args = node.args
        if _is_square(node):
            ufunc, args = np.square, args[:1]
        # `**` is not always `np.power`, and a tensor has operators of its own.
        if ufunc in (None, np.power) or ufunc.signature or node.kwargs or node.meta.get("written"):
            continue
        operands = [x for x in node.all_input_nodes if not isinstance(example_of(x), SYMBOLIC)]
        if result.nbytes < LARGE or not all(map(is_array, operands)):
            continue
        for operand in operands:
            old = example_of(operand)
            if old.is_like(result) and len(operand.users) == 1 and makers[old.storage] is operand:
                node.target, node.args, node.kwargs = ufunc, args, {"out": operand}
                has_changed = True
                break
    return has_changed


def _is_square(node: fx.Node) -> bool:
    is_of_floats = node.target is operator.pow and example_of(node).dtype.kind == "f"
    return is_of_floats and type(node.args[1]) is int and node.args[1] == 2
