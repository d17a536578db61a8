"""Frames to leave alone. The hook does not start on libraries, and messages point past them.

Library code is still inlined when the user's code calls it. Dynamo: `trace_rules.py`.
"""

import functools
import gc
import itertools
import os
import sysconfig
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch


def folder_of(file: str) -> str:
    return os.path.dirname(file) + os.sep


TORCH = folder_of(torch.__file__)
NUMPY = folder_of(numpy.__file__)
MINIDYNAMO = folder_of(os.path.dirname(__file__))
STANDARD_LIBRARY = (folder_of(os.__file__), sysconfig.get_path("stdlib") + os.sep, "<frozen ")
LIBRARIES = frozenset({"torch", "numpy"})
PACKAGE_FOLDERS = ("site-packages", "dist-packages")

# `torch.compiler.disable` and the real `torch.compile` call the user's function from in here.
DYNAMO = os.path.join(TORCH, "_dynamo", "")
OPTIM = os.path.join(TORCH, "optim", "")
OFF_LIMITS = (
    DYNAMO,
    os.path.join(TORCH, "autograd", "graph.py"),  # runs the backward pass, and so our kernels
    "<frozen importlib",
)
# In a notebook, `print` runs a dozen Python functions of these, which are no part of the program.
NOTEBOOK_PACKAGES = tuple(os.path.join("-packages", name, "") for name in ("ipykernel", "IPython"))


@functools.lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    """Whether the file belongs to torch, NumPy, the standard library or minidynamo itself."""
    if filename.startswith((TORCH, NUMPY, MINIDYNAMO)):
        return True
    return any(
        filename.startswith(folder) and not filename[len(folder) :].startswith(PACKAGE_FOLDERS)
        for folder in STANDARD_LIBRARY
    )


def is_written_by_a_library(code: CodeType) -> bool:
    """`namedtuple` and `dataclass` write methods as text, which belongs to no file."""
    is_method = code.co_varnames[:1] == ("_cls",) or code.co_qualname.startswith("__create_fn__.")
    return is_library(code.co_filename) or (code.co_filename == "<string>" and is_method)


def is_off_limits(filename: str) -> bool:
    """Whether not even the functions that this file calls are compiled."""
    return filename.startswith(OFF_LIMITS) or any(each in filename for each in NOTEBOOK_PACKAGES)


def may_touch_tensors(function: Any, values: tuple[Any, ...]) -> bool:
    """Whether to compile a frame that nobody asked for (Dynamo: `has_tensor_in_frame`).

    A quick look at its names, and a few levels into what it is given. A wrong answer costs speed.
    """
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
    if cls is ModuleType:
        return vars(real).get("__name__", "").partition(".")[0] in LIBRARIES
    if cls in (FunctionType, BuiltinFunctionType):
        return str(real.__module__).partition(".")[0] in LIBRARIES
    return issubclass(cls, torch.Tensor | torch.nn.Module | numpy.ndarray)


def parts_of(real: Any) -> Iterator[Any]:
    """What an object refers to, found without running any of its code."""
    if not issubclass(type(real), type | ModuleType | FunctionType):
        yield from gc.get_referents(real)[:100]
