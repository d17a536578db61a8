"""The sizes of the results of ops that compute (PyTorch: `_meta_registrations.py`).

A rule gives only sizes: a tuple for one result, a list of tuples for several. The dtype, the
order of dimensions in memory and the errors come from the real kernel, run on a miniature of
the arguments (see `inference.py`). A miniature cannot show that sizes 5 and 7 disagree, so the
rule must `require` that they agree. Layers are in `layer_rules.py`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.tensors import operators, view_rules
from minidynamo.tensors.metadata import Metadata, Sizes
from minidynamo.tensors.view_rules import put, require, wrap_dim

Size = tuple[Any, ...]


@dataclass(frozen=True)
class Rule:
    sizes: Callable[..., Any]
    may_raise: bool = False
    miniature: bool = True
    """False if other arguments depend on the sizes, so that the kernel must run at full size."""


_RULES: dict[Any, Rule] = {}


def size_rule(names: str, may_raise: bool = False, miniature: bool = True) -> Callable[[Any], Any]:
    def register(sizes: Any) -> Any:
        for op in operators.overloads(names):
            if not operators.out_names(op):
                _RULES[op] = Rule(sizes, may_raise, miniature)
        return sizes

    return register


@functools.cache
def rule_for(op: Any) -> Rule | None:
    """An op that writes its result, such as `add_`, shares the rule of its functional twin."""
    for candidate in (op, operators.functional_twin(op)):
        if candidate in _RULES:
            return _RULES[candidate]
    for candidate in (op, operators.functional_twin(op)):
        if candidate is not None and torch.Tag.pointwise in candidate.tags:
            return Rule(pointwise)
    return None


def is_pointwise(op: Any) -> bool:
    rule = rule_for(op)
    return rule is not None and rule.sizes is pointwise


def broadcast(*sizes: Sizes) -> Size:
    result: list[Any] = [1] * max(map(len, sizes), default=0)
    for size in sizes:
        for dim, length in enumerate(size, len(result) - len(size)):
            if type(result[dim]) is int and result[dim] == 1:
                result[dim] = length
            elif result[dim] != length and length != 1:
                require(result[dim] == 1)
                result[dim] = length
    return tuple(result)


def require_broadcasts_to(source: Sizes, target: Sizes) -> None:
    require(broadcast(target, source) == tuple(target))


# Pointwise ops. Most carry a tag that says so; these are the rest.


@size_rule(
    """floor_divide rsub complex polar __and__ __or__ __xor__ __lshift__ __rshift__ where.self
    gelu gelu_backward elu elu_backward leaky_relu leaky_relu_backward softplus softplus_backward
    hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward
    hardshrink hardshrink_backward softshrink softshrink_backward mish mish_backward silu_backward
    celu threshold _prelu_kernel _prelu_kernel_backward native_dropout_backward masked_fill
    log_sigmoid_forward mse_loss_backward smooth_l1_loss_backward huber_loss_backward"""
)
def pointwise(*arguments: Any) -> Size:
    return broadcast(*(each.size for each in arguments if isinstance(each, Metadata)))


@size_rule(
    """clone _to_copy fill zero empty_like zeros_like ones_like full_like rand_like randn_like
    randint_like bernoulli.p uniform normal_functional exponential random native_dropout
    tril triu flip roll cumsum cumprod logcumsumexp cummax cummin sort _softmax _log_softmax
    _safe_softmax log_sigmoid_backward _conj_physical"""
)
def like_first(x: Metadata, *rest: Any) -> Size:
    return x.size


size_rule("isin.Tensor_Tensor isin.Tensor_Scalar bucketize.Tensor normal.Tensor_float")(like_first)
size_rule("bernoulli.default poisson", may_raise=True)(like_first)


@size_rule("masked_scatter", may_raise=True)
def masked_scatter(x: Metadata, mask: Metadata, source: Metadata) -> Size:
    return pointwise(x, mask)


@size_rule("copy.default")
def copy(x: Metadata, source: Any, non_blocking: bool) -> Size:
    require_broadcasts_to(pointwise(source), x.size)
    return x.size


@size_rule("_softmax_backward_data _log_softmax_backward_data")
def like_both(x: Metadata, other: Metadata, *rest: Any) -> Size:
    require(x.size == other.size)
    return x.size


# Factories


@size_rule(
    """empty.memory_format zeros ones full rand randn randint new_empty new_zeros new_ones new_full
    scalar_tensor"""
)
def factory(*arguments: Any) -> Size:
    return tuple(next((each for each in arguments if isinstance(each, list)), ()))


@size_rule("empty_strided new_empty_strided", miniature=False)
def strided_factory(*arguments: Any) -> Size:
    return factory(*arguments)


@size_rule("arange", miniature=False)
def arange(*arguments: Any) -> Size:
    numbers = arguments[:-4]  # Without dtype, layout, device and pin_memory.
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    require(end >= start if step > 0 else end <= start)
    if all(isinstance(each, int | torch.SymInt) for each in (start, end, step)):
        return ((end - start + step - (1 if step > 0 else -1)) // step,)
    return (math.ceil((end - start) / step),)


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


@size_rule(
    """sum.dim_IntList mean.dim nansum prod.dim_int amax amin max.dim min.dim argmax argmin any.dim
    any.dims all.dim all.dims logsumexp.default median.dim aminmax"""
)
def reduction(x: Metadata, dims: Any, keepdim: bool, *rest: Any) -> Size:
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    reduced = {wrap_dim(dim, x.rank) for dim in dims}
    kept = [dim for dim in range(x.rank) if keepdim or dim not in reduced]
    return tuple(1 if dim in reduced else x.size[dim] for dim in kept)


@size_rule(
    """sum.default mean.default prod.default max.default min.default any.default all.default
    median.default trace"""
)
def total(x: Metadata, *rest: Any) -> Size:
    return ()


@size_rule("var.correction std.correction var_mean.correction std_mean.correction")
def variance(x: Metadata, dims: Any, correction: Any, keepdim: bool) -> Size:
    return reduction(x, dims, keepdim)


@size_rule("count_nonzero.dim_IntList count_nonzero.default")
def count_nonzero(x: Metadata, dims: Any) -> Size:
    return reduction(x, dims, keepdim=False)


@size_rule("linalg_vector_norm")
def vector_norm(x: Metadata, order: Any, dims: Any, keepdim: bool, dtype: Any) -> Size:
    return reduction(x, dims, keepdim)


@size_rule("topk", miniature=False)
def topk(x: Metadata, count: Any, dim: int, *rest: Any) -> Size:
    dim = wrap_dim(dim, x.rank)
    require(x.rank and 0 <= count <= x.size[dim])
    return put(x.size, dim, count)


# Matrix products


@size_rule("mm.default bmm.default mv dot vdot")
def matmul(left: Metadata, right: Metadata) -> Size:
    require(left.rank and right.rank and left.size[:-2] == right.size[:-2])
    require(left.size[-1] == right.size[-min(right.rank, 2)])
    return left.size[:-1] + (right.size[-1:] if right.rank > 1 else ())


@size_rule("addmm.default baddbmm.default addmv _addmm_activation")
def add_matmul(bias: Metadata, left: Metadata, right: Metadata, *scales: Any) -> Size:
    size = matmul(left, right)
    require_broadcasts_to(bias.size, size)
    return size


@size_rule("_cdist_forward _euclidean_dist")
def distances(left: Metadata, right: Metadata, *options: Any) -> Size:
    require(left.size[-1] == right.size[-1])
    return (*broadcast(left.size[:-2], right.size[:-2]), left.size[-2], right.size[-2])


# Moving elements


@size_rule("cat.default")
def cat(tensors: list[Metadata], dim: int) -> Size:
    # An empty vector may be joined to anything.
    tensors = [x for x in tensors if x.rank != 1 or x.size[0] != 0] or tensors
    require(tensors and all(x.rank == tensors[0].rank > 0 for x in tensors))
    dim = wrap_dim(dim, tensors[0].rank)
    require(all(put(x.size, dim) == put(tensors[0].size, dim) for x in tensors))
    return put(tensors[0].size, dim, sum(x.size[dim] for x in tensors))


@size_rule("stack")
def stack(tensors: list[Metadata], dim: int) -> Size:
    return cat([view_rules.unsqueeze(x, dim) for x in tensors], dim)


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


def _scatter_into_view(view: Callable[..., Metadata]) -> Callable[..., Size]:
    def sizes(x: Metadata, source: Metadata, *where: Any) -> Size:
        require(view(x, *where).size == source.size)
        return x.size

    return sizes


size_rule("slice_scatter", miniature=False)(_scatter_into_view(view_rules.slice_))
size_rule("select_scatter", miniature=False)(_scatter_into_view(view_rules.select))
size_rule("diagonal_scatter", miniature=False)(_scatter_into_view(view_rules.diagonal))
size_rule("as_strided_scatter", miniature=False)(_scatter_into_view(view_rules.as_strided))


@size_rule("slice_backward select_backward diagonal_backward unfold_backward", miniature=False)
def view_backward(gradient: Metadata, input_size: Sizes, *where: Any) -> Size:
    return tuple(input_size)


# Indexing by tensors


@size_rule("index.Tensor _unsafe_index.Tensor", may_raise=True)
def index(x: Metadata, indices: list[Metadata | None]) -> Size:
    used = {dim: each.size for dim, each in enumerate(indices) if each is not None}
    require(used and len(indices) <= x.rank)
    rest = [x.size[dim] for dim in range(x.rank) if dim not in used]
    # The indexed dimensions stay in place if they are neighbours, and otherwise come first.
    place = min(used) if max(used) - min(used) < len(used) else 0
    return (*rest[:place], *broadcast(*used.values()), *rest[place:])


@size_rule("index_put.default _index_put_impl.default _unsafe_index_put", may_raise=True)
def index_put(x: Metadata, indices: list[Any], values: Metadata, *options: Any) -> Size:
    masks = [each for each in indices if each and each.dtype in (torch.bool, torch.uint8)]
    if masks:
        start = indices.index(masks[0])
        require(values.numel == 1 and sum(each is not None for each in indices) == 1)
        require(masks[0].size == x.size[start : start + masks[0].rank])
    else:
        size = index(x, indices)
        require_broadcasts_to(values.size, (1,) * (values.rank - len(size)) + size)
    return x.size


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
