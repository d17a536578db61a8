"""What generated code means by `torch` and `Tensor`.

It calls ops that the user's program never named, as `t` for a linear layer, and may run long after
its guards were checked. So it must not see monkey-patches.
"""

import types
from typing import Any

import torch as patchable

from minidynamo.tensors.torch_private import TensorBase, aten_functions

Tensor: Any = TensorBase
torch: Any = types.ModuleType("torch")
vars(torch).update(vars(patchable))
vars(torch).pop("__getattr__", None)  # With one, CPython takes the slow way to every attribute.
for _name in dir(aten_functions):
    if not _name.startswith("__"):
        setattr(torch, _name, getattr(aten_functions, _name))
