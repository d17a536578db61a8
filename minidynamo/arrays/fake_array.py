"""An array or a NumPy scalar with everything but data."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy

from minidynamo.tensors import Storage
from minidynamo.tracer.kinds import PluginFake

WARNS_ON_WRITE = 1 << 31


class PrivateStorage(Storage):
    """NumPy allocated it in this graph, so nobody sees it if the graph fails."""


@dataclass(frozen=True, repr=False)
class FakeArray(PluginFake):
    """Two that are equal are the same elements."""

    dtype: numpy.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage: Storage
    """Shared with its views, and with the tensor that it was made from."""
    offset: int = 0
    """In bytes, as the strides are. It is 0 for the array that the storage began as."""
    writeable: bool = field(default=True, compare=False)
    is_scalar: bool = field(default=False, compare=False)
    """A `numpy.float32`, for example, which is not the same as an array without dimensions."""
    owns_data: bool = field(default=False, compare=False)
    moves_by: tuple[str, ...] = ()
    """The subscripts that led to it and differ from call to call. `offset` is only this call's."""

    @staticmethod
    def of(real: Any, storage: Storage, offset: int = 0) -> "FakeArray":
        is_scalar = isinstance(real, numpy.generic)
        writeable = not is_scalar and real.flags.writeable
        traits = writeable, is_scalar, real.flags.owndata
        return FakeArray(real.dtype, real.shape, real.strides, storage, offset, *traits)

    def is_like(self, other: "FakeArray") -> bool:
        """`long` and `long long` are equal dtypes, but their scalars are of different classes."""
        is_same_type = self.dtype.type is other.dtype.type
        return is_same_type and (self.shape, self.strides) == (other.shape, other.strides)

    @property
    def cls(self) -> type:
        return self.dtype.type if self.is_scalar else numpy.ndarray

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def bounds(self) -> tuple[int, int]:
        """The bytes that it spans, counted from its first element. Strides may be negative."""
        reaches = [max(n - 1, 0) * step for n, step in zip(self.shape, self.strides, strict=True)]
        low, high = (sum(side(each, 0) for each in reaches) for side in (min, max))
        return low, high + self.itemsize

    def __repr__(self) -> str:
        return f"numpy.{self.dtype}{'' if self.is_scalar else list(self.shape)}"


def refusal(real: Any) -> str | None:
    """Why no fake array can stand for this array or scalar, or None if one can."""
    if type(real) not in (numpy.ndarray, real.dtype.type):
        return f"it is a {type(real).__name__}, a subclass"
    if real.dtype.kind not in "biufc" or not real.dtype.isnative or real.dtype.metadata:
        return f"its dtype is {real.dtype}"
    if real.flags.num & WARNS_ON_WRITE:
        return "it comes from broadcast_arrays(), and warns when asked if it is writeable"
    return None if real.flags.aligned else "it is not aligned"
