"""The sizes of the results of ops that compute (PyTorch: `_meta_registrations.py`).

A rule gives only sizes: a tuple for one result, a list of tuples for several. The dtype, the
order of dimensions in memory and the errors come from the real kernel, run on a miniature of
the arguments (see `inference.py`). So a rule need not check ranks, dims, or which sizes are 1. But
a miniature cannot show that sizes 5 and 7 disagree, so the rule must `require` that they agree, as
`broadcast` does. These are the basic ops; a plug-in has the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.plugins import Table
from minidynamo.tensors import operators
from minidynamo.tensors.fake_tensor import Metadata, Sizes

Size = tuple[Any, ...]


@dataclass(frozen=True)
class Rule:
    sizes: Callable[..., Any]
    may_raise: bool = False
    miniature: bool = True
    """False if other arguments depend on the sizes, so that the kernel must run at full size."""
    takes: str = ""
    """The arguments that it is given, by name, with None for one that an op lacks. Else all."""


SIZE_RULES: Table[Any, Rule] = Table("size rules")
"""By ATen overload. An op without one is probed at full size."""


def size_rule(names: str, **options: Any) -> Callable[[Any], Any]:
    def register(sizes: Any) -> Any:
        for op in operators.overloads(names):
            if not operators.out_names(op):
                SIZE_RULES[op] = Rule(sizes, **options)
        return sizes

    return register


def rule_for(op: Any) -> Rule | None:
    """An op that writes its result, such as `add_`, shares the rule of its functional twin."""
    if op not in SIZE_RULES and operators.declared_writes(op):
        op = operators.functional_twin(op) or op
    if op in SIZE_RULES or operators.is_view(op):
        return SIZE_RULES.get(op)
    return Rule(pointwise) if torch.Tag.pointwise in op.tags else SIZE_RULES.find(op)


def is_pointwise(op: Any) -> bool:
    rule = rule_for(op)
    return rule is not None and rule.sizes is pointwise


class Declined(Exception):
    """The rule does not cover these arguments, most likely because they are wrong. An
    `IndexError`, as for a dimension that a tensor lacks, says the same."""


def require(condition: Any) -> None:
    if not condition:
        raise Declined


def wrap_dim(dim: Any, rank: int) -> int:
    """Count a dimension from the front. A tensor of rank 0 accepts 0 and -1."""
    return range(max(rank, 1))[dim]


def put(sizes: Sizes, dim: int, *values: Any) -> tuple[Any, ...]:
    """The sizes with the one at `dim` replaced by any number of others."""
    dim = wrap_dim(dim, len(sizes))
    return (*sizes[:dim], *values, *sizes[dim + 1 :])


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


def masks_in(indices: list[Metadata | None]) -> list[Metadata]:
    return [each for each in indices if each and each.dtype in (torch.bool, torch.uint8)]


# Pointwise ops. Most carry a tag that says so; these are the rest.


@size_rule(
    """floor_divide rsub complex polar __and__ __or__ __xor__ __lshift__ __rshift__ where.self
    masked_fill"""
)
def pointwise(*arguments: Any) -> Size:
    return broadcast(*(each.size for each in arguments if isinstance(each, Metadata)))


@size_rule(
    """clone _to_copy fill zero empty_like zeros_like ones_like full_like rand_like randn_like
    randint_like bernoulli.p uniform normal_functional exponential random
    tril triu flip roll cumsum _conj_physical"""
)
def like_first(x: Metadata, *rest: Any) -> Size:
    return x.size


@size_rule("copy.default")
def copy(x: Metadata, source: Any, non_blocking: bool) -> Size:
    return pointwise(x, source)


def sizes_of(*arguments: Metadata | Sizes | None) -> list[Size]:
    """One result for each argument that the rule `takes`: a tensor like it, or of those sizes."""
    return [each.size if isinstance(each, Metadata) else tuple(each or ()) for each in arguments]


size_rule(
    """empty.memory_format zeros ones full rand randn randint new_empty new_zeros new_ones new_full
    scalar_tensor""",
    takes="size",
)(sizes_of)
size_rule("empty_strided new_empty_strided", takes="size", miniature=False)(sizes_of)


# Reductions


@size_rule(
    """sum.default sum.dim_IntList nansum mean.default mean.dim prod.default prod.dim_int trace
    amax amin aminmax argmax argmin max.default max.dim min.default min.dim median.default
    median.dim any.default any.dim any.dims all.default all.dim all.dims logsumexp.default
    var.correction std.correction var_mean.correction std_mean.correction linalg_vector_norm
    count_nonzero.default count_nonzero.dim_IntList""",
    takes="self dim keepdim",
)
def reduction(x: Metadata, dims: Any, keepdim: bool | None) -> Size:
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    reduced = {wrap_dim(dim, x.rank) for dim in dims}
    kept = [dim for dim in range(x.rank) if keepdim or dim not in reduced]
    return tuple(1 if dim in reduced else x.size[dim] for dim in kept)


# Matrix products


@size_rule("mm.default bmm.default mv dot vdot")
def matmul(left: Metadata, right: Metadata) -> Size:
    require(left.size[:-2] == right.size[:-2])
    require(left.size[-1] == right.size[-min(right.rank, 2)])
    return left.size[:-1] + (right.size[-1:] if right.rank > 1 else ())


@size_rule("addmm.default baddbmm.default addmv _addmm_activation")
def add_matmul(bias: Metadata, left: Metadata, right: Metadata, *scales: Any) -> Size:
    return broadcast(matmul(left, right), bias.size)


# Moving elements


@size_rule("cat.default")
def cat(tensors: list[Metadata], dim: int) -> Size:
    # An empty vector may be joined to anything.
    tensors = [x for x in tensors if x.rank != 1 or x.size[0] != 0] or tensors
    require(all(put(x.size, dim) == put(tensors[0].size, dim) for x in tensors))
    return put(tensors[0].size, dim, sum(x.size[dim] for x in tensors))
