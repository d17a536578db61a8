"""The tensors that a wrapper allocates, and those that it receives from ATen."""

import ctypes
import mmap
import sys

import torch

HUGE = 2**22
"""From this many bytes on, a buffer asks for huge pages."""

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocate(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: str = "cpu"
) -> torch.Tensor:
    """An ordinary uninitialized tensor.

    Large ones come fresh from the operating system, which stops the kernel at its first write to
    each page. With 4 KB pages that takes several times as long as the kernel itself.
    """
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if sys.platform == "linux" and device == "cpu" and (size := tensor.nbytes) >= HUGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """A tensor with the strides that were predicted. Kernels read raw memory, so we make sure."""
    # ATen may leave out a result that only its own backward op would read.
    if tensor is None or (tensor.stride() == strides and not tensor.is_neg()):
        return tensor
    sizes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size < 2 or actual == wanted for size, actual, wanted in sizes) and not tensor.is_neg():
        return tensor
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    copy[distinct] = tensor[distinct]
    return copy
