"""Where the arrays of a graph lie in memory."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from minidynamo.arrays.fake_array import FakeArray
from minidynamo.codegen.values import Unsupported
from minidynamo.tensors.fake_tensor import Metadata


def steps_of(array: FakeArray) -> tuple[int, ...]:
    """The strides in elements."""
    if any(stride % array.itemsize for stride in array.strides):
        raise Unsupported("its strides are not whole elements")
    return tuple(stride // array.itemsize for stride in array.strides)


def as_tensor(array: FakeArray) -> Metadata:
    """A tensor that lies in memory in the same way, for the questions that tensors can answer."""
    return Metadata(array.shape, steps_of(array), 0, torch.uint8, torch.device("cpu"))


def part_of(array: FakeArray, key: tuple[Any, ...]) -> FakeArray:
    """The view at a basic index. NumPy works it out, on an array that is never read."""
    whole = np.lib.stride_tricks.as_strided(np.empty(1, array.dtype), array.shape, array.strides)
    part = whole[key]
    offset = array.offset + part.ctypes.data - whole.ctypes.data
    return replace(array, shape=part.shape, strides=part.strides, offset=offset)


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def basic_index(key: Any) -> tuple[Any, ...] | None:
    """An index of constants as one that gives a view, even of a single element."""
    items = key if isinstance(key, tuple) else (key,)
    for item in items:
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
        if not all(part is None or part is ... or type(part) is int for part in parts):
            return None
    return items if ... in items else (*items, ...)


def is_array(node: fx.Node) -> bool:
    """A NumPy scalar counts as one."""
    return isinstance(example_of(node), FakeArray)


def is_view(node: fx.Node) -> bool:
    """Whether a call does nothing but give another name to the memory of an argument."""
    if not is_array(node) or node.meta.get("written") or node.meta.get("may_raise"):
        return False
    arrays = map(example_of, filter(is_array, node.all_input_nodes))
    return any(each.storage is example_of(node).storage for each in arrays)
