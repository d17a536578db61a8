"""Where the arrays of a graph lie in memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx

from minidynamo.arrays.fake_array import FakeArray
from minidynamo.codegen.values import Unsupported


@dataclass(frozen=True)
class Layout:
    """Two arrays with equal layouts are the same elements. All numbers count bytes."""

    maker: fx.Node
    """The first node that has this memory."""
    is_private: bool
    """Whether NumPy allocated it in this graph, so that nobody sees it if the graph fails."""
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides in elements."""
        if any(stride % self.dtype.itemsize for stride in self.strides):
            raise Unsupported("its strides are not whole elements")
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    @property
    def dense_steps(self) -> tuple[int, ...]:
        """Those of an array with no gaps whose axes lie in the same order."""
        order = sorted(range(len(self.shape)), key=lambda dim: -abs(self.strides[dim]))
        inside = {dim: order[place + 1 :] for place, dim in enumerate(order)}
        return tuple(math.prod(self.shape[each] for each in inside[dim]) for dim in sorted(order))

    @property
    def is_dense(self) -> bool:
        sizes = zip(self.shape, self.steps, self.dense_steps, strict=True)
        return all(size == 1 or step == dense for size, step, dense in sizes)

    @property
    def is_distinct(self) -> bool:
        """True only if no two elements share memory."""
        reach = 0
        for step, size in sorted(zip(map(abs, self.steps), self.shape, strict=True)):
            if size > 1 and step <= reach:
                return False
            reach += step * (size - 1)
        return True

    def part(self, key: tuple[Any, ...]) -> "Layout":
        """The view at a basic index. NumPy works it out, on an array that is never read."""
        whole = np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides)
        part = whole[key]
        offset = self.offset + part.ctypes.data - whole.ctypes.data
        return replace(self, shape=part.shape, strides=part.strides, offset=offset)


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


class Layouts(dict[fx.Node, Layout]):
    """Of each node that is an array or a NumPy scalar."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        makers: dict[object, fx.Node] = {}
        for node in graph.nodes:
            if isinstance(fake := example_of(node), FakeArray):
                maker = makers.setdefault(node if fake.is_scalar else fake.storage, node)
                place = fake.dtype, fake.shape, fake.strides, fake.offset
                self[node] = Layout(maker, _allocates(maker), *place)

    def is_view(self, node: fx.Node) -> bool:
        """Whether a call does nothing but give another name to the memory of an argument."""
        if node not in self or node.meta.get("written") or node.meta.get("may_raise"):
            return False
        maker = self[node].maker
        return any(each in self and self[each].maker is maker for each in node.all_input_nodes)


def _allocates(maker: fx.Node) -> bool:
    given = map(example_of, maker.all_input_nodes)
    is_borrowed = any(isinstance(each, torch.Tensor | tuple) for each in given)
    return maker.op.startswith("call") and not is_borrowed
