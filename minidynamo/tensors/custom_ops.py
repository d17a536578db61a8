"""Whether a custom op can do more than compute its result.

One that can must run exactly once, and after the Python writes before it, which costs graph
breaks. Most are a few calls of torch, and can neither see nor change anything else.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch

from minidynamo.tensors import torch_private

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


def state_named_by(op: Any) -> Iterator[tuple[Any, str | None]]:
    """The objects that an op's Python code names, each with None, and those of its globals and
    cells that it assigns, each with the key. The functions that it names are followed."""
    overload = getattr(op, "default", op)
    pending = [torch_private.python_kernel(overload)] if hasattr(overload, "namespace") else []
    for function in (each for each in pending if type(each) is FunctionType):
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for each in dis.get_instructions(code):
            real = namespace.get(each.argval) if each.opname == "LOAD_GLOBAL" else None
            if each.opname == "STORE_GLOBAL":
                yield namespace, each.argval
            elif each.opname == "STORE_DEREF" and each.argval in cells:
                yield cells[each.argval], None
            elif each.opname == "LOAD_DEREF" and each.argval in cells:
                real = cells[each.argval].cell_contents
            if type(real) is FunctionType and real not in pending:
                pending.append(real)
            elif not isinstance(real, FunctionType | ModuleType | torch.Tensor | None):
                yield real, None
