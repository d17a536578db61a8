"""A tensor with everything but data (PyTorch: `FakeTensor`).

It reports the real device, so torch picks the kernels, casts and derivatives that it would pick
for the real tensor, and autograd keeps its books on it as on any other. Every op that gets past
autograd lands in the tensor's `FakeMode`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from minidynamo.tensors import operators, torch_private
from minidynamo.tensors.numbers import expression_of, hint_of, simplified, specialize

if TYPE_CHECKING:
    from minidynamo.tensors.fake_mode import FakeMode

aten = torch.ops.aten

Sizes = Sequence[Any]


class NeedsData(Exception):
    """An op cannot be run without data: its result depends on values, or it must not be tried."""


class Storage:
    """Stands for the memory that a tensor shares with its views. Only its identity matters."""

    def __init__(self, is_input: bool = False) -> None:
        self.is_input = is_input


@dataclass(frozen=True, eq=False)
class Metadata:
    """All that a tensor is apart from its data. Its numbers are ints or symbolic ints, and the
    code does not tell them apart: an `if` on a symbolic size adds the guard that it needs."""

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


def channels_last_strides(size: Sizes) -> tuple[Any, ...]:
    _, channels, height, width = size
    return height * width * channels, 1, width * channels, channels


class FakeTensor(torch.Tensor):
    fake_mode: "FakeMode"
    fake_storage: Storage
    view_depth = 0
    """How many views lie between it and its base. The tracer counts them."""
    _metadata: Metadata
    _asks_python: bool
    _replacements_seen = 0

    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def __new__(cls, mode: "FakeMode", metadata: Metadata, storage: Storage) -> "FakeTensor":
        # With symbolic sizes, C++ asks us each time it needs one: see `QUESTIONS`.
        initial = _countable(metadata) if metadata.is_symbolic else metadata
        self = torch_private.make_tensor_without_data(cls, initial, metadata.is_symbolic)
        self.fake_mode, self.fake_storage, self._metadata = mode, storage, metadata
        self._asks_python = metadata.is_symbolic
        if initial is not metadata:
            self.change_layout(metadata)
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only outside the mode, which otherwise sees the op first."""
        for each in operators.values_in((args, kwargs)):
            if isinstance(each, FakeTensor):
                return each.fake_mode.__torch_dispatch__(op, types, args, kwargs)
        return NotImplemented

    @property
    def metadata(self) -> Metadata:
        return self._latest_metadata() if self._asks_python else self._metadata

    def _latest_metadata(self) -> Metadata:
        """Guards may have settled some of its symbols since it was last asked for."""
        count = len(self.fake_mode.shape_env.replacements)
        if count != self._replacements_seen:
            self._metadata, self._replacements_seen = self._metadata.map(simplified), count
        return self._metadata

    def change_layout(self, metadata: Metadata) -> None:
        """For `squeeze_`, `t_` and the like."""
        self._metadata = metadata if self._asks_python else metadata.map(specialize)
        with self.fake_mode:
            torch_private.set_layout(self, self._metadata)

    # C++ would answer these too, but with torch's inexact kind of symbolic number, and outside
    # the mode only after importing `torch.distributed.tensor` and sympy.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.metadata.size)

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.metadata.size[dim]

    def stride(self, dim: Any = None) -> Any:
        return self.metadata.stride if dim is None else self.metadata.stride[dim]

    def numel(self) -> Any:
        return self.metadata.numel

    def storage_offset(self) -> Any:
        return self.metadata.offset

    def dim(self) -> int:
        return self.metadata.rank

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        return self.metadata.is_contiguous(memory_format)

    ndim = property(dim)
    ndimension, nelement = dim, numel

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor({self.metadata}, {self.device})"


def _countable(metadata: Metadata) -> Metadata:
    """Some composite ops read a vector of lengths directly. Torch's check that the data exist
    looks at a plain count of elements, so without one that would crash instead of raising."""
    is_lengths = metadata.rank == 1 and metadata.dtype is torch.int64
    return metadata.map(hint_of) if is_lengths else metadata


def storage_of(fake: Any) -> Storage:
    return fake.fake_storage


def _looks_like(metadata: Metadata, memory_format: torch.memory_format) -> bool:
    small = metadata.miniature()
    with torch_private.without_dispatch_to_python():
        example = torch.empty_strided(small.size, small.stride, device="cpu")
        return aten.is_strides_like_format.default(example, memory_format)


# What C++ asks about a tensor with symbolic sizes. Code that was not written for them asks for
# plain numbers, which specializes them.
QUESTIONS: dict[Any, Any] = {
    aten.dim.default: lambda metadata: metadata.rank,
    aten.sym_size.default: lambda metadata: metadata.size,
    aten.sym_stride.default: lambda metadata: metadata.stride,
    aten.sym_numel.default: lambda metadata: metadata.numel,
    aten.sym_storage_offset.default: lambda metadata: metadata.offset,
    aten.size.default: lambda metadata: tuple(map(specialize, metadata.size)),
    aten.stride.default: lambda metadata: tuple(map(specialize, metadata.stride)),
    aten.numel.default: lambda metadata: specialize(metadata.numel),
    aten.storage_offset.default: lambda metadata: specialize(metadata.offset),
    aten.is_same_size.default: lambda metadata, other: torch.Size(metadata.size) == other.shape,
    aten.is_contiguous.default: Metadata.is_contiguous,
    aten.is_contiguous.memory_format: Metadata.is_contiguous,
    aten.sym_is_contiguous.default: Metadata.is_contiguous,
    aten.is_non_overlapping_and_dense.default: Metadata.is_dense,
    aten.is_strides_like_format.default: _looks_like,
}


def refusal(tensor: torch.Tensor) -> str | None:
    """Why no fake tensor can stand for this one, or None if one can."""
    if tensor.is_nested:
        return "it is a nested tensor"
    if tensor.layout is not torch.strided:
        return f"its layout is {tensor.layout}"
    if tensor.is_quantized:
        return "it is quantized"
    if tensor.is_meta:
        return "it is on the meta device"
    if torch_private.is_functorch_wrapped(tensor):
        return "it belongs to a torch.func transform"
    if tensor.is_conj() or tensor.is_neg() or torch_private.is_zero_tensor(tensor):
        return "it is lazily conjugated, negated or zero"
    if any(getattr(tensor, "names", ())):
        return "it has named dimensions"
    if torch_private.has_tangent(tensor):
        return "it carries a tangent for forward-mode differentiation"
    return None
