"""Whether a custom op can do more than compute its result.

One that can must run exactly once, and after the Python writes before it, which costs graph
breaks. Most are a few calls of torch, and can neither see nor change anything else.
"""

import functools
from types import ModuleType
from typing import Any

import numpy
import torch

from minidynamo.tensors import torch_private
from minidynamo.tensors.custom_ops import CUSTOM_OPS
from minidynamo.tracer.patches import instructions_within, uses_in

COMPUTING_MODULES = {"math", "torch.functional", "torch.nn.functional", torch_private.NN_FUNCTIONS}
COMPUTING_BUILTINS = """abs all any bool enumerate float int isinstance len list max min range
    reversed round slice sorted sum tuple zip AssertionError RuntimeError ValueError""".split()
REACH_OUTSIDE = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")


@functools.lru_cache(maxsize=256)
def only_computes(op: Any) -> bool:
    """False unless it is written in Python, and names nothing but operations on its arguments."""
    function = torch_private.python_kernel(op)
    if not hasattr(function, "__code__") or function.__closure__:
        return False
    if any(each.name in REACH_OUTSIDE for each in instructions_within(function.__code__)):
        return False
    paths, _ = uses_in(function.__code__)
    return all(is_operation(function.__globals__, *path) for path in paths)


def is_operation(namespace: dict[str, Any], name: str, *attributes: str) -> bool:
    if name not in namespace:
        return name in COMPUTING_BUILTINS
    real = namespace[name]
    for attribute in attributes:
        real = vars(real).get(attribute) if isinstance(real, ModuleType) else real
    if isinstance(real, torch.dtype | numpy.ufunc) or torch_private.is_aten_function(real):
        return True
    return callable(real) and getattr(real, "__module__", None) in COMPUTING_MODULES


CUSTOM_OPS["only computes"] = only_computes
