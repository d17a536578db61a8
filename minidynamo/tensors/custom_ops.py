"""What a custom op may do besides computing its result, as far as its Python code shows."""

import dis
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from minidynamo.plugins import Table
from minidynamo.tensors import torch_private

CUSTOM_OPS: Table[str, Callable[[Any], bool]] = Table("custom ops")
"""Under "only computes", the test for an op that can neither see nor change anything else."""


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
