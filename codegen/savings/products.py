"""Choose the routine for a matrix product with few rows, as in decoding or with one sentence.

ATen calls MKL, which copies the weight into a layout of its own on each call, and often keeps to
one thread. With few rows, that takes longer than the product. oneDNN reads a weight of `nn.Linear`
where it lies, but takes some 40 µs to start. A convolution rearranges its weight too, which one
over single pixels can avoid: it is a product.

The rules look only at sizes, threads and the processor, so that runs can be repeated. No packed
weight is kept between calls: a write through `.data` would leave it stale.
"""

import functools
import platform
from pathlib import Path
from typing import Any

import torch
from torch import fx

from minidynamo.codegen.sizes import elements_of, hint, shape_of, strides_of
from minidynamo.codegen.support.unpatched import Tensor
from minidynamo.tensors.fake_tensor import channels_last_strides
from minidynamo.tensors.operators import aten

LEAST_WEIGHT, LARGE_WEIGHT = 2**17, 2**20


def is_quicker(rows: int, inner: int, columns: int) -> bool:
    """Whether oneDNN beats MKL. docs/codegen.md has the figures."""
    if inner * columns < LEAST_WEIGHT or rows > 48:
        return False
    if rows == 1:
        return inner * columns >= LARGE_WEIGHT // 2 and torch.get_num_threads() > 1 and _is_amd()
    leaves_threads_idle = min(inner, columns) <= 640 and torch.get_num_threads() > 1
    return rows >= 8 if inner * columns >= LARGE_WEIGHT else rows >= 16 and leaves_threads_idle


def has_few_rows(node: fx.Node) -> bool:
    """Whether `multiply_few_rows` should compute this node, in a call like the traced one."""
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    *bias, x, matrix = (each.meta["val"] for each in node.args)  # type: ignore[union-attr]
    if x.dtype is not torch.float32 or x.device.type != "cpu" or not _has_both_libraries():
        return False
    rows, (inner, columns) = hint(shape_of(x)[0]), shape_of(matrix)
    if any(shape_of(each) != (columns,) for each in bias):
        return False
    layouts = [(1, inner), (columns, 1)] if rows == 1 else [(1, inner)]
    return strides_of(matrix) in layouts and is_quicker(rows, hint(inner), hint(columns))


def multiply_few_rows(x: torch.Tensor, matrix: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """`x @ matrix + bias`"""
    if is_quicker(Tensor.size(x, 0), *Tensor.size(matrix)) and torch.backends.mkldnn.enabled:
        return _linear(x, Tensor.t(matrix), bias)
    return Tensor.mm(x, matrix) if bias is None else Tensor.addmm(bias, x, matrix)


def is_product_of_pixels(node: Any) -> bool:
    """Whether it is a 1 x 1 convolution with a large weight, of images with their channels last."""
    if node.target is not aten.convolution.default or not _has_both_libraries():
        return False
    x, weight, result = (each.meta["val"] for each in (*node.args[:2], node))
    padding, _, is_transposed, _, groups = node.args[4:]
    if x.dtype is not torch.float32 or x.device.type != "cpu" or shape_of(weight)[2:] != (1, 1):
        return False
    return (
        not (any(padding) or is_transposed or groups != 1)
        and not _may_lose_precision()
        and strides_of(result) == channels_last_strides(shape_of(result))
        and elements_of(result) >= 16 * hint(shape_of(result)[1])
        and elements_of(weight) >= LARGE_WEIGHT
    )


def multiply_pixels(x: Any, weight: Any, bias: Any, stride: list[int], *rest: Any) -> torch.Tensor:
    """`convolution`, where each pixel is a row."""
    if not torch.backends.mkldnn.enabled:
        return aten.convolution.default(x, weight, bias, stride, *rest)
    pixels = Tensor.permute(x, 0, 2, 3, 1)
    for dim, step in ((1, stride[0]), (2, stride[-1])):
        pixels = aten.slice.Tensor(pixels, dim, step=step)
    matrix = Tensor.contiguous(Tensor.flatten(weight, 1))
    product = _linear(Tensor.flatten(pixels, 0, 2), matrix, bias)
    count, height, width, _ = Tensor.size(pixels)
    size = count, Tensor.size(weight, 0), height, width
    return Tensor.as_strided_(product, size, channels_last_strides(size))  # Not a view.


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    bias = bias if bias is None else Tensor.contiguous(bias)  # oneDNN would take it to be.
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _may_lose_precision() -> bool:
    """Products and convolutions each have a switch for that. The graph's guards hold both."""
    library: Any = torch.backends.mkldnn
    return not {library.matmul.fp32_precision, library.conv.fp32_precision} <= {"none", "ieee"}


@functools.cache
def _has_both_libraries() -> bool:
    return torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


@functools.cache
def _is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (info.read_text() if info.exists() else platform.processor())
