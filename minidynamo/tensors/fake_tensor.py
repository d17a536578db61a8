"""A tensor with everything but data (PyTorch: `FakeTensor`).

It reports the real device, so torch picks the kernels, casts and derivatives that it would pick
for the real tensor, and autograd keeps its books on it as on any other. Every op that gets past
autograd lands in the tensor's `FakeMode`.
"""

from typing import TYPE_CHECKING, Any

import torch

from minidynamo.tensors import torch_private
from minidynamo.tensors.metadata import Metadata
from minidynamo.tensors.numbers import fix, hint_of, simplified

if TYPE_CHECKING:
    from minidynamo.tensors.fake_mode import FakeMode

aten = torch.ops.aten


class NeedsData(Exception):
    """An op cannot be run without data: its result depends on values, or it must not be tried."""


class Storage:
    """Stands for the memory that a tensor shares with its views. Only its identity matters."""

    def __init__(self, is_input: bool = False) -> None:
        self.is_input = is_input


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
        for argument in (*args, *(kwargs or {}).values()):
            for each in argument if isinstance(argument, list | tuple) else (argument,):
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
        self._metadata = metadata if self._asks_python else metadata.map(fix)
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
# plain numbers, which fixes them.
QUESTIONS: dict[Any, Any] = {
    aten.dim.default: lambda metadata: metadata.rank,
    aten.sym_size.default: lambda metadata: metadata.size,
    aten.sym_stride.default: lambda metadata: metadata.stride,
    aten.sym_numel.default: lambda metadata: metadata.numel,
    aten.sym_storage_offset.default: lambda metadata: metadata.offset,
    aten.size.default: lambda metadata: tuple(map(fix, metadata.size)),
    aten.stride.default: lambda metadata: tuple(map(fix, metadata.stride)),
    aten.numel.default: lambda metadata: fix(metadata.numel),
    aten.storage_offset.default: lambda metadata: fix(metadata.offset),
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
