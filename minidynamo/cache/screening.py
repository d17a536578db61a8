"""Is a frame worth compiling, if nobody asked for it? (Dynamo: `has_tensor_in_frame`)

Code that runs uncompiled under the hook calls many functions, for logging or parsing, that have
nothing to do with tensors. A wrong answer costs only speed.
"""

import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch

LIBRARIES = frozenset({"torch", "numpy"})


def may_touch_tensors(function: Any, values: tuple[Any, ...]) -> bool:
    """A quick look at the names that the function uses, and a few levels into what it is given."""
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    layer = [*values, *(function.__closure__ or ())]
    if any(map(is_numerical, named)) or LIBRARIES.intersection(function.__code__.co_names):
        return True
    for _ in range(4):
        if any(map(is_numerical, layer)):
            return True
        layer = list(itertools.islice(itertools.chain.from_iterable(map(parts_of, layer)), 500))
    return False


def is_numerical(real: Any) -> bool:
    cls = type(real)
    if cls is types.ModuleType:
        return vars(real).get("__name__", "").partition(".")[0] in LIBRARIES
    if cls in (types.FunctionType, types.BuiltinFunctionType):
        return str(real.__module__).partition(".")[0] in LIBRARIES
    return issubclass(cls, torch.Tensor | torch.nn.Module | numpy.ndarray)


def parts_of(real: Any) -> Iterator[Any]:
    """What an object refers to, found without running any of its code."""
    if not issubclass(type(real), type | types.ModuleType | types.FunctionType):
        yield from gc.get_referents(real)[:100]
