"""Whose code is this? The hook does not start on libraries, and messages point past them.

Library code is still inlined when the user's code calls it. Dynamo: `trace_rules.py`.
"""

import functools
import os
import sysconfig
from types import CodeType

import numpy
import torch


def folder_of(file: str) -> str:
    return os.path.dirname(file) + os.sep


TORCH = folder_of(torch.__file__)
MINIDYNAMO = folder_of(os.path.dirname(__file__))
STANDARD_LIBRARY = (folder_of(os.__file__), sysconfig.get_path("stdlib") + os.sep, "<frozen ")
PACKAGE_FOLDERS = ("site-packages", "dist-packages")

# `torch.compiler.disable` and the real `torch.compile` call the user's function from in here.
DYNAMO = os.path.join(TORCH, "_dynamo", "")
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
    if filename.startswith((TORCH, MINIDYNAMO, folder_of(numpy.__file__))):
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
