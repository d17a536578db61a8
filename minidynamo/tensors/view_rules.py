"""The sizes, strides and offset of each view (PyTorch: `_refs` and `_meta_registrations.py`).

A rule takes the op's arguments in the order of its schema, with `Metadata` for tensors. It need
not explain a bad argument: it calls `require`, and the real kernel then raises its own error.
"""

import math
from collections.abc import Callable
from typing import Any

from minidynamo.plugins import Table
from minidynamo.tensors.fake_tensor import Metadata, Sizes, contiguous_strides, same
from minidynamo.tensors.operators import overloads
from minidynamo.tensors.size_rules import put, require, wrap_dim

VIEW_RULES: Table[Any, Callable[..., Any]] = Table("view rules")
"""By ATen overload: for views, and for the few other ops whose whole layout is as easy to say."""


def view_rule(names: str) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        VIEW_RULES.update(dict.fromkeys(overloads(names), rule))
        return rule

    return register


def keep_dims(x: Metadata, dims: Sizes) -> Metadata:
    return x.viewed([x.size[dim] for dim in dims], [x.stride[dim] for dim in dims])


@view_rule("alias detach lift_fresh")
def alias(x: Metadata) -> Metadata:
    return x


@view_rule("view.default _unsafe_view.default")
def view(x: Metadata, size: Sizes) -> Metadata:
    unknown = [dim for dim, each in enumerate(size) if each < 0]
    if unknown:
        known = math.prod(put(size, unknown[0]))
        require(len(unknown) == 1 and size[unknown[0]] == -1 and known != 0)
        size = put(size, unknown[0], x.numel // known)
    require(math.prod(size) == x.numel)
    if x.numel == 0:
        unchanged = tuple(size) == x.size
        return x.viewed(size, x.stride if unchanged else contiguous_strides(size))
    # Walk outwards through the runs of dimensions that are evenly spaced in memory. Each run
    # must hold a whole number of the new dimensions.
    stride, new = [1] * len(size), len(size) - 1
    held, placed, step = 1, 1, x.stride[-1] if x.rank else 1
    for old in reversed(range(x.rank)):
        held *= x.size[old]
        if old and (same(x.stride[old - 1], held * step) or x.size[old - 1] == 1):
            continue
        if old and x.stride[old - 1] == held * step:
            continue
        while new >= 0 and (old == 0 or placed != held or size[new] == 1):
            stride[new], placed, new = placed * step, placed * size[new], new - 1
        require(placed == held)
        held, placed, step = 1, 1, x.stride[old - 1]
    return x.viewed(size, stride)


@view_rule("as_strided as_strided_ _reshape_alias")
def as_strided(x: Metadata, size: Sizes, stride: Sizes, offset: Any = None) -> Metadata:
    require(len(size) == len(stride) and all(each >= 0 for each in (*size, *stride)))
    return x.viewed(size, stride, 0 if offset is None else offset - x.offset)


@view_rule("expand")
def expand(x: Metadata, size: Sizes, implicit: bool) -> Metadata:
    added = len(size) - x.rank
    require(added >= 0)
    size, stride = list(size), [0] * len(size)
    for dim in reversed(range(len(size))):
        if dim >= added:
            had, step = x.size[dim - added], x.stride[dim - added]
            size[dim] = had if size[dim] == -1 else size[dim]
        else:
            had, step = 1, size[dim + 1] * stride[dim + 1] if x.rank else 0
        if size[dim] == had:
            stride[dim] = step
        else:
            require(had == 1 and size[dim] >= 0)
    return x.viewed(size, stride)


@view_rule("permute")
def permute(x: Metadata, dims: Sizes) -> Metadata:
    dims = [wrap_dim(dim, x.rank) for dim in dims]
    require(sorted(dims) == list(range(x.rank)))
    return keep_dims(x, dims)


@view_rule("transpose.int transpose_")
def transpose(x: Metadata, first: int, second: int) -> Metadata:
    first, second = wrap_dim(first, x.rank), wrap_dim(second, x.rank)
    return keep_dims(x, [{first: second, second: first}.get(dim, dim) for dim in range(x.rank)])


@view_rule("t t_")
def t(x: Metadata) -> Metadata:
    require(x.rank <= 2)
    return transpose(x, 0, -1)


@view_rule("squeeze.default squeeze.dim squeeze.dims squeeze_.default squeeze_.dim squeeze_.dims")
def squeeze(x: Metadata, dims: Any = None) -> Metadata:
    dims = range(x.rank) if dims is None else dims if isinstance(dims, list) else [dims]
    chosen = {wrap_dim(dim, x.rank) for dim in dims}
    require(len(chosen) == len(dims))
    return keep_dims(x, [dim for dim in range(x.rank) if dim not in chosen or x.size[dim] != 1])


@view_rule("unsqueeze unsqueeze_")
def unsqueeze(x: Metadata, dim: int) -> Metadata:
    dim = wrap_dim(dim, x.rank + 1)
    step = x.size[dim] * x.stride[dim] if dim < x.rank else 1
    return x.viewed((*x.size[:dim], 1, *x.size[dim:]), (*x.stride[:dim], step, *x.stride[dim:]))


@view_rule("select.int")
def select(x: Metadata, dim: int, index: Any) -> Metadata:
    index = index + x.size[dim] if index < 0 else index
    require(0 <= index < x.size[dim])
    return x.viewed(put(x.size, dim), put(x.stride, dim), index * x.stride[dim])


@view_rule("slice.Tensor")
def slice_(x: Metadata, dim: int, start: Any, end: Any, step: Any) -> Metadata:
    require(step > 0)
    length = x.size[dim]

    def clamp(index: Any, least: Any) -> Any:
        index = index + length if index < 0 else index
        return least if index < least else length if index > length else index

    start = 0 if start is None else clamp(start, 0)
    end = length if end is None else clamp(end, start)
    size = put(x.size, dim, (end - start + step - 1) // step)
    return x.viewed(size, put(x.stride, dim, x.stride[dim] * step), start * x.stride[dim])
