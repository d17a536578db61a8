"""Functions with which users' code talks to the tracer (Dynamo: `decorators.py`).

Run uncompiled, they do nothing of note. The tracer recognises them, or the marks they leave.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

DYNAMIC_DIMENSIONS = "_minidynamo_dynamic_dimensions"
allowed_in_graph: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def graph_break() -> None:
    """End the graph here. Tracing resumes after this call."""


def is_compiling() -> bool:
    """True in code that is being traced, and so in the compiled code that comes of it."""
    return False


def allow_in_graph(fn: Function) -> Function:
    """Record calls of `fn` as single nodes of the graph, without tracing into it.

    `fn` must return tensors, and depend only on the tensors and plain values that it is given. It
    is not guarded, it also runs on tensors without data while compiling, and lowering looks inside.
    """
    if not callable(fn):
        raise TypeError(f"allow_in_graph() takes a function, not {type(fn).__name__}")
    allowed_in_graph[id(fn)] = fn
    return fn


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Make one dimension of `tensor` symbolic the first time that it is compiled for."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic() takes a tensor, not {type(tensor).__name__}")
    if type(dim) is not int:
        raise TypeError(f"dim must be an int, not {type(dim).__name__}")
    if not -tensor.dim() <= dim < tensor.dim():
        raise IndexError(f"dim {dim} is out of range for a tensor of {tensor.dim()} dimensions")
    marked: frozenset[int] = getattr(tensor, DYNAMIC_DIMENSIONS, frozenset())
    setattr(tensor, DYNAMIC_DIMENSIONS, marked | {dim % tensor.dim()})
