"""What generated code means by `torch` and `Tensor`.

It calls ops that the user's program never named, as `t` for a linear layer, and may run long after
its guards were checked. So it must not see monkey-patches.
"""

import types
from typing import Any

import torch as patchable

Tensor: Any = patchable._C.TensorBase
torch: Any = types.ModuleType("torch")
vars(torch).update(vars(patchable))
vars(torch).pop("__getattr__", None)  # With one, CPython takes the slow way to every attribute.
for _name in dir(patchable._C._VariableFunctions):
    if not _name.startswith("__"):
        setattr(torch, _name, getattr(patchable._C._VariableFunctions, _name))
