"""Rules for the rarer views and ops on tensors. `tensors/size_rules.py` says what a rule is."""

from dataclasses import replace
from typing import Any

import torch

from minidynamo.tensors.fake_tensor import Metadata, Sizes
from minidynamo.tensors.size_rules import (
    Size,
    broadcast,
    like_first,
    masks_in,
    pointwise,
    put,
    reduction,
    require,
    require_broadcasts_to,
    size_rule,
    wrap_dim,
)
from minidynamo.tensors.view_rules import keep_dims, scatter_into, view_rule

size_rule("cumprod logcumsumexp cummax cummin sort")(like_first)
size_rule("isin.Tensor_Tensor isin.Tensor_Scalar bucketize.Tensor normal.Tensor_float")(like_first)
size_rule("bernoulli.default poisson", may_raise=True)(like_first)


# Views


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
    dim = wrap_dim(dim, x.rank)
    require(x.rank and 0 <= window <= x.size[dim] and step > 0)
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
    require(x.dtype in (torch.float32, torch.float64) and x.rank and x.size[-1] == 2)
    require(x.stride[-1] == 1 and all(each % 2 == 0 for each in (*x.stride[:-1], x.offset)))
    stride = tuple(each // 2 for each in x.stride[:-1])
    return Metadata(x.size[:-1], stride, x.offset // 2, x.dtype.to_complex(), x.device)


size_rule("diagonal_scatter", miniature=False)(scatter_into(diagonal))


# Factories


@size_rule("eye", miniature=False)
def eye(*arguments: Any) -> Size:
    return arguments[0], arguments[-5]


@size_rule("linspace.default", miniature=False)
def linspace(start: Any, end: Any, steps: Any, *options: Any) -> Size:
    return (steps,)


@size_rule("randperm.default", miniature=False)
def randperm(count: Any, *options: Any) -> Size:
    return (count,)


@size_rule("multinomial", may_raise=True, miniature=False)
def multinomial(weights: Metadata, count: Any, replacement: bool, generator: None) -> Size:
    require(weights.rank and (replacement or count <= weights.size[-1]))
    return (*weights.size[:-1], count)


# Reductions


@size_rule("count_nonzero.dim_IntList count_nonzero.default")
def count_nonzero(x: Metadata, dims: Any) -> Size:
    return reduction(x, dims, keepdim=False)


@size_rule("topk", miniature=False)
def topk(x: Metadata, count: Any, dim: int, *rest: Any) -> Size:
    dim = wrap_dim(dim, x.rank)
    require(x.rank and 0 <= count <= x.size[dim])
    return put(x.size, dim, count)


@size_rule("_cdist_forward _euclidean_dist")
def distances(left: Metadata, right: Metadata, *options: Any) -> Size:
    require(left.size[-1] == right.size[-1])
    return (*broadcast(left.size[:-2], right.size[:-2]), left.size[-2], right.size[-2])


# Moving elements


@size_rule("repeat")
def repeat(x: Metadata, repeats: Sizes) -> Size:
    require(len(repeats) >= x.rank)
    size = (1,) * (len(repeats) - x.rank) + x.size
    return tuple(length * count for length, count in zip(size, repeats, strict=True))


@size_rule("diag_embed", miniature=False)
def diag_embed(x: Metadata, offset: int, first: int, second: int) -> Size:
    require(x.rank)
    size = list(x.size[:-1])
    for dim in sorted(wrap_dim(each, x.rank + 1) for each in (first, second)):
        size.insert(dim, x.size[-1] + abs(offset))
    return tuple(size)


# Indexing by tensors


@size_rule("index.Tensor _unsafe_index.Tensor", may_raise=True)
def index(x: Metadata, indices: list[Metadata | None]) -> Size:
    require(not masks_in(indices))  # The size would depend on data.
    used = {dim: each.size for dim, each in enumerate(indices) if each is not None}
    require(used and len(indices) <= x.rank)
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
        size = index(x, indices)
        require_broadcasts_to(values.size, (1,) * (values.rank - len(size)) + size)
    return x.size


@size_rule("masked_scatter", may_raise=True)
def masked_scatter(x: Metadata, mask: Metadata, source: Metadata) -> Size:
    return pointwise(x, mask)


@size_rule("index_select.default", may_raise=True)
def index_select(x: Metadata, dim: int, indices: Metadata) -> Size:
    require(x.rank)
    return put(x.size, wrap_dim(dim, x.rank), indices.numel)


@size_rule("index_add.default index_copy.default", may_raise=True)
def index_add(x: Metadata, dim: int, indices: Metadata, source: Metadata, *alpha: Any) -> Size:
    require(index_select(x, dim, indices) == source.size)
    return x.size


size_rule("index_fill.int_Scalar index_fill.int_Tensor", may_raise=True)(like_first)


@size_rule("searchsorted.Tensor")
def searchsorted(boundaries: Metadata, values: Metadata, *options: Any) -> Size:
    require(options[-1] is None)  # With a sorter, it could raise.
    require(boundaries.rank == 1 or boundaries.size[:-1] == values.size[:-1])
    return values.size


@size_rule("gather.default", may_raise=True)
def gather(x: Metadata, dim: int, indices: Metadata, *rest: Any) -> Size:
    dim = wrap_dim(dim, x.rank)
    require(indices.rank == x.rank)
    require(all(indices.size[each] <= x.size[each] for each in range(x.rank) if each != dim))
    return indices.size


@size_rule("scatter scatter_add scatter_reduce", may_raise=True)
def scatter(x: Metadata, dim: int, indices: Metadata, source: Any, *rest: Any) -> Size:
    gather(x, dim, indices)
    if isinstance(source, Metadata):
        require(source.rank == indices.rank)
        require(all(a <= b for a, b in zip(indices.size, source.size, strict=True)))
    return x.size
