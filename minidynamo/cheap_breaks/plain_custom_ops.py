"""Whether a custom op can do more than compute its result.

One that can must run exactly once, and after the Python writes before it, which costs graph
breaks. Most are a few calls of torch, and can neither see nor change anything else.
"""

import dis
import functools
from types import CodeType, ModuleType
from typing import Any

import numpy
import torch

from minidynamo.tensors import torch_private
from minidynamo.tensors.custom_ops import CUSTOM_OPS

COMPUTING_MODULES = {"math", "torch.functional", "torch.nn.functional", "torch._C._nn"}
COMPUTING_BUILTINS = """abs all any bool enumerate float int isinstance len list max min range
    reversed round slice sorted sum tuple zip AssertionError RuntimeError ValueError""".split()
REACH_OUTSIDE = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")


@functools.lru_cache(maxsize=256)
def only_computes(op: Any) -> bool:
    """False unless it is written in Python, and names nothing but operations on its arguments."""
    function = torch_private.python_kernel(op)
    if not hasattr(function, "__code__") or function.__closure__:
        return False
    return names_only_operations(function.__code__, function.__globals__)


def names_only_operations(code: CodeType, namespace: dict[str, Any]) -> bool:
    instructions = dis.get_instructions(code)
    for instruction in instructions:
        name = instruction.argval
        if instruction.opname in REACH_OUTSIDE:
            return False
        if isinstance(name, CodeType) and not names_only_operations(name, namespace):
            return False
        if instruction.opname != "LOAD_GLOBAL":
            continue
        if name not in namespace and name in COMPUTING_BUILTINS:
            continue
        found = namespace.get(name)
        while isinstance(found, ModuleType):
            step = next(instructions)
            is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            found = vars(found).get(step.argval) if is_attribute else None
        if not is_operation(found):
            return False
    return True


def is_operation(real: Any) -> bool:
    if isinstance(real, torch.dtype | numpy.ufunc) or torch_private.is_aten_function(real):
        return True
    return callable(real) and getattr(real, "__module__", None) in COMPUTING_MODULES


CUSTOM_OPS["only computes"] = only_computes
