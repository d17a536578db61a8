"""All that a tensor is apart from its data, and the arithmetic of strides.

Sizes here are ints or symbolic ints. The code does not tell them apart: an `if` on a symbolic
size adds the guard that it needs by itself.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from minidynamo.tensors.numbers import expression_of, hint_of

Sizes = Sequence[Any]


@dataclass(frozen=True, eq=False)
class Metadata:
    size: tuple[Any, ...]
    stride: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "Metadata":
        offset = tensor.storage_offset()
        return Metadata(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.device)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.size)}"

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def numel(self) -> Any:
        return math.prod(self.size)

    @functools.cached_property
    def is_symbolic(self) -> bool:
        return any(type(each) is not int for each in (*self.size, *self.stride, self.offset))

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for equal metadata. Comparing keys adds no guard."""
        numbers = (*self.size, *self.stride, self.offset)
        plain = (each if type(each) is int else expression_of(each).source for each in numbers)
        return (*plain, self.dtype, self.device)

    def viewed(self, size: Sizes, stride: Sizes, shift: Any = 0) -> "Metadata":
        return Metadata(tuple(size), tuple(stride), self.offset + shift, self.dtype, self.device)

    def map(self, function: Any) -> "Metadata":
        size, stride = tuple(map(function, self.size)), tuple(map(function, self.stride))
        return replace(self, size=size, stride=stride, offset=function(self.offset))

    def is_dense_in(self, order: Sequence[int]) -> bool:
        """Whether the elements fill a block of memory, with `order` from innermost to outermost."""
        expected = 1
        for dim in order:
            # The stride of a dimension of size 1 is never used. Most strides are known to
            # match, and then the size needs no guard.
            stride = self.stride[dim]
            if not same(stride, expected) and self.size[dim] != 1 and stride != expected:
                return False
            expected = expected * self.size[dim]
        return True

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        if memory_format in (torch.channels_last, torch.channels_last_3d):
            rank = 4 if memory_format is torch.channels_last else 5
            return self.rank == rank and self.is_dense_in([1, *range(rank - 1, 1, -1), 0])
        return self.is_dense_in(range(self.rank - 1, -1, -1)) or any(n == 0 for n in self.size)

    def is_dense(self) -> bool:
        return self.is_dense_in(self.order())

    def order(self) -> list[int]:
        """The dimensions from innermost to outermost, in the call being traced."""
        return sorted(
            range(self.rank), key=lambda d: (hint_of(self.stride[d]), hint_of(self.size[d]))
        )

    def repeats_elements(self) -> bool:
        pairs = zip(self.size, self.stride, strict=True)
        return any(same(stride, 0) and size > 1 for size, stride in pairs)

    def extent(self) -> Any:
        """How many elements of storage lie between the first element and the last, inclusive."""
        return 1 + sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))

    def miniature(self) -> "Metadata":
        """The same layout with no size above 2: the same order of dimensions, gaps and repeats."""
        size = tuple(shrink(each) for each in self.size)
        stride = [0] * self.rank
        last, small_last, end, small_end, inner = 0, 0, 1, 1, -1
        for dim in self.order():
            step = self.stride[dim]
            if step == last:
                # Torch breaks a tie by the sizes, and those are about to become equal.
                is_tie = inner >= 0 and size[dim] > 1 and step == self.stride[inner]
                earlier, later = sorted((inner, dim)) if is_tie else (dim, dim)
                small = small_last + bool(self.size[later] > self.size[earlier])
            elif step == end:
                small = small_end
            else:
                small = max(small_end, small_last) + 1 if step > end else small_last + 1
            stride[dim], last, small_last = small, step, small
            if size[dim] > 1 and small:
                end, small_end, inner = step * self.size[dim], small * size[dim], dim
        return Metadata(size, tuple(stride), 0, self.dtype, self.device)

    def compacted(self) -> "Metadata":
        """The same sizes and order of dimensions, without gaps or repeats."""
        if self.is_dense():
            return replace(self, offset=0)
        order = range(self.rank - 1, -1, -1) if self.repeats_elements() else self.order()
        stride, step = [0] * self.rank, 1
        for dim in order:
            stride[dim], step = step, step * self.size[dim]
        return replace(self, stride=tuple(stride), offset=0)

    def resized(self, size: Sizes) -> "Metadata | None":
        """This concrete layout for other sizes. None if it is not dense and so cannot follow."""
        strides, end, new_end = {1: 1}, 1, 1
        for dim in self.order():
            if self.size[dim] > 1:
                if self.stride[dim] != end:
                    return None
                end, new_end = end * self.size[dim], new_end * size[dim]
                strides[end] = new_end
        stride = tuple(strides.get(each, each) for each in self.stride)
        return replace(self, size=tuple(size), stride=stride)


def shrink(size: Any) -> int:
    """0, 1 or 2: all that the layout of a result can depend on."""
    return 2 if size >= 2 else 1 if size == 1 else 0 if size == 0 else -1


def same(first: Any, second: Any) -> bool:
    """Whether two numbers are known to be equal. Adds no guard."""
    return (first == second) is True


def contiguous_strides(size: Sizes) -> list[Any]:
    stride = [1] * len(size)
    for dim in range(len(size) - 1, 0, -1):
        stride[dim - 1] = stride[dim] * (1 if size[dim] == 0 else size[dim])
    return stride
