"""Rules for the rarer views and ops on tensors. `tensors/size_rules.py` says what a rule is."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from minidynamo.tensors.fake_tensor import Metadata, Sizes, contiguous_strides
from minidynamo.tensors.numbers import hint_of
from minidynamo.tensors.size_rules import (
    Size,
    broadcast,
    like_first,
    masks_in,
    pointwise,
    put,
    require,
    size_rule,
    sizes_of,
    wrap_dim,
)
from minidynamo.tensors.view_rules import as_strided, keep_dims, select, slice_, view_rule

size_rule("cumprod logcumsumexp cummax cummin sort")(like_first)
size_rule("isin.Tensor_Tensor isin.Tensor_Scalar bucketize.Tensor normal.Tensor_float")(like_first)
size_rule("bernoulli.default poisson", may_raise=True)(like_first)


# Views


@view_rule("split_with_sizes unsafe_split_with_sizes.default")
def split_with_sizes(x: Metadata, lengths: Sizes, dim: int) -> list[Metadata]:
    require(all(each >= 0 for each in lengths) and sum(lengths) == x.size[dim])
    pieces, start = [], 0
    for length in lengths:
        pieces.append(x.viewed(put(x.size, dim, length), x.stride, start * x.stride[dim]))
        start += length
    return pieces


@view_rule("split.Tensor unsafe_split.Tensor")
def split(x: Metadata, length: Any, dim: int) -> list[Metadata]:
    require(length > 0)
    total = x.size[dim]
    whole = max(hint_of(total) - 1, 0) // hint_of(length)
    require(total <= (whole + 1) * length and (whole == 0 or total > whole * length))
    return split_with_sizes(x, [length] * whole + [total - length * whole], dim)


@view_rule("unbind.int")
def unbind(x: Metadata, dim: int) -> list[Metadata]:
    return [select(x, dim, index) for index in range(x.size[dim])]


@view_rule("diagonal.default")
def diagonal(x: Metadata, offset: int, first: int, second: int) -> Metadata:
    first, second = wrap_dim(first, x.rank), wrap_dim(second, x.rank)
    require(first != second)
    length = max(min(x.size[first] + min(offset, 0), x.size[second] - max(offset, 0)), 0)
    shift = offset * x.stride[second] if offset >= 0 else -offset * x.stride[first]
    rest = keep_dims(x, [dim for dim in range(x.rank) if dim not in (first, second)])
    stride = (*rest.stride, x.stride[first] + x.stride[second])
    return x.viewed((*rest.size, length), stride, shift if length != 0 else 0)


@view_rule("unfold")
def unfold(x: Metadata, dim: int, window: Any, step: Any) -> Metadata:
    require(0 <= window <= x.size[dim] and step > 0)
    size = put(x.size, dim, (x.size[dim] - window) // step + 1)
    return x.viewed((*size, window), (*put(x.stride, dim, x.stride[dim] * step), x.stride[dim]))


@view_rule("view.dtype")
def view_dtype(x: Metadata, dtype: torch.dtype) -> Metadata:
    require(dtype.itemsize == x.dtype.itemsize)
    return replace(x, dtype=dtype)


@view_rule("view_as_real")
def view_as_real(x: Metadata) -> Metadata:
    require(x.dtype.is_complex)
    stride = (*(2 * each for each in x.stride), 1)
    return Metadata((*x.size, 2), stride, 2 * x.offset, x.dtype.to_real(), x.device)


@view_rule("view_as_complex")
def view_as_complex(x: Metadata) -> Metadata:
    require(x.dtype in (torch.float32, torch.float64) and x.size[-1] == 2)
    require(x.stride[-1] == 1 and all(each % 2 == 0 for each in (*x.stride[:-1], x.offset)))
    stride = tuple(each // 2 for each in x.stride[:-1])
    return Metadata(x.size[:-1], stride, x.offset // 2, x.dtype.to_complex(), x.device)


# Putting a view back. A loop over the rows of a tensor does it often, so none may cost a probe.


def scatter_into(view: Callable[..., Metadata]) -> Callable[..., Size]:
    def sizes(x: Metadata, source: Metadata, *where: Any) -> Size:
        require(view(x, *where).size == source.size)
        return x.size

    return sizes


def _register_inverses(name: str, view: Callable[..., Metadata]) -> None:
    sizes = size_rule(f"{name}_scatter", miniature=False)(scatter_into(view))

    @view_rule(f"{name}_scatter.default")
    def scatter(x: Metadata, source: Metadata, *where: Any) -> Metadata:
        require(not x.repeats_elements())
        return replace(x, size=sizes(x, source, *where), offset=0)

    @view_rule(f"{name}_backward.default")
    def backward(gradient: Metadata, size: Sizes, *where: Any) -> Metadata:
        whole = gradient.viewed(size, contiguous_strides(size), -gradient.offset)
        return replace(whole, size=sizes(whole, gradient, *where))


_register_inverses("select", select)
_register_inverses("slice", slice_)
size_rule("as_strided_scatter", miniature=False)(scatter_into(as_strided))
size_rule("diagonal_scatter", miniature=False)(scatter_into(diagonal))
_VIEW_GRADIENTS = "slice_backward select_backward diagonal_backward unfold_backward"
size_rule(_VIEW_GRADIENTS, takes="input_sizes", miniature=False)(sizes_of)


# Factories


@size_rule("arange", takes="start end step", miniature=False)
def arange(start: Any, end: Any, step: Any) -> Size:
    start, step = 0 if start is None else start, 1 if step is None else step
    require(end >= start if step > 0 else end <= start)
    if all(isinstance(each, int | torch.SymInt) for each in (start, end, step)):
        return ((end - start + step - (1 if step > 0 else -1)) // step,)
    return (math.ceil((end - start) / step),)


@size_rule("eye", takes="n m", miniature=False)
def eye(rows: Any, columns: Any) -> Size:
    return rows, rows if columns is None else columns


@size_rule("linspace.default", takes="steps", miniature=False)
@size_rule("randperm.default", takes="n", miniature=False)
def vector(length: Any) -> Size:
    return (length,)


@size_rule("multinomial", may_raise=True, miniature=False)
def multinomial(weights: Metadata, count: Any, replacement: bool, generator: None) -> Size:
    require(replacement or count <= weights.size[-1])
    return (*weights.size[:-1], count)


# Reductions


@size_rule("topk", miniature=False)
def topk(x: Metadata, count: Any, dim: int, *rest: Any) -> Size:
    require(0 <= count <= x.size[dim])
    return put(x.size, dim, count)


@size_rule("_cdist_forward _euclidean_dist")
def distances(left: Metadata, right: Metadata, *options: Any) -> Size:
    require(left.size[-1] == right.size[-1])
    return (*broadcast(left.size[:-2], right.size[:-2]), left.size[-2], right.size[-2])


# Moving elements


@size_rule("stack")
def stack(tensors: list[Metadata], dim: int) -> Size:
    size = tensors[0].size
    require(all(x.size == size for x in tensors))
    dim = wrap_dim(dim, len(size) + 1)
    return (*size[:dim], len(tensors), *size[dim:])


@size_rule("repeat")
def repeat(x: Metadata, repeats: Sizes) -> Size:
    size = (1,) * (len(repeats) - x.rank) + x.size
    return tuple(length * count for length, count in zip(size, repeats, strict=True))


@size_rule("diag_embed", miniature=False)
def diag_embed(x: Metadata, offset: int, first: int, second: int) -> Size:
    size = list(x.size[:-1])
    for dim in sorted(wrap_dim(each, x.rank + 1) for each in (first, second)):
        size.insert(dim, x.size[-1] + abs(offset))
    return tuple(size)


# Indexing by tensors


@size_rule("index.Tensor _unsafe_index.Tensor", may_raise=True)
def index(x: Metadata, indices: list[Metadata | None]) -> Size:
    require(not masks_in(indices))  # The size would depend on data.
    used = {dim: each.size for dim, each in enumerate(indices) if each is not None}
    rest = [x.size[dim] for dim in range(x.rank) if dim not in used]
    # The indexed dimensions stay in place if they are neighbours, and otherwise come first.
    place = min(used) if max(used) - min(used) < len(used) else 0
    return (*rest[:place], *broadcast(*used.values()), *rest[place:])


@size_rule("index_put.default _index_put_impl.default _unsafe_index_put", may_raise=True)
def index_put(x: Metadata, indices: list[Any], values: Metadata, *options: Any) -> Size:
    if masks := masks_in(indices):
        start = indices.index(masks[0])
        require(values.numel == 1 and sum(each is not None for each in indices) == 1)
        require(masks[0].size == x.size[start : start + masks[0].rank])
    else:
        broadcast(index(x, indices), values.size)
    return x.size


@size_rule("masked_scatter", may_raise=True)
def masked_scatter(x: Metadata, mask: Metadata, source: Metadata) -> Size:
    return pointwise(x, mask)


@size_rule("index_select.default", may_raise=True)
def index_select(x: Metadata, dim: int, indices: Metadata) -> Size:
    return put(x.size, dim, indices.numel)


@size_rule("index_add.default index_copy.default", may_raise=True)
def index_add(x: Metadata, dim: int, indices: Metadata, source: Metadata, *alpha: Any) -> Size:
    require(index_select(x, dim, indices) == source.size)
    return x.size


size_rule("index_fill.int_Scalar index_fill.int_Tensor", may_raise=True)(like_first)


@size_rule("searchsorted.Tensor", takes="sorted_sequence self sorter")
def searchsorted(boundaries: Metadata, values: Metadata, sorter: Any) -> Size:
    require(sorter is None)  # With a sorter, it could raise.
    require(boundaries.rank == 1 or boundaries.size[:-1] == values.size[:-1])
    return values.size


def _require_within(inner: Sizes, outer: Sizes) -> None:
    require(all(part <= whole for part, whole in zip(inner, outer, strict=True)))


@size_rule("gather.default", may_raise=True)
def gather(x: Metadata, dim: int, indices: Metadata, *rest: Any) -> Size:
    _require_within(put(indices.size, dim), put(x.size, dim))
    return indices.size


@size_rule("scatter scatter_add scatter_reduce", may_raise=True)
def scatter(x: Metadata, dim: int, indices: Metadata, source: Any, *rest: Any) -> Size:
    gather(x, dim, indices)
    if isinstance(source, Metadata):
        _require_within(indices.size, source.size)
    return x.size
