"""`associative_scan`, which libraries call in place of a loop when they are being compiled.

The real one combines many pairs at once under `vmap`. The function is promised to be pure and
associative, so combining them one by one gives the same, but for rounding.
"""

from typing import Any

import torch

from minidynamo.polyfills.primitives import give_up
from minidynamo.tensors.torch_private import associative_scan, pytree
from minidynamo.tracer.registry import polyfill


@polyfill(associative_scan)
def scan(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    leaves, structure = pytree.tree_flatten(xs)
    is_on_gpu = all(isinstance(x, torch.Tensor) and x.is_cuda for x in leaves)
    if combine_mode != "generic" and not (combine_mode == "pointwise" and is_on_gpu):
        give_up("associative_scan() in this combine_mode")
    are_alike = all(is_like(x, leaves[0], dim) for x in leaves)
    if not leaves or not are_alike or type(reverse) is not bool:
        give_up("associative_scan() of these arguments")
    rows = list(zip(*[x.unbind(dim) for x in leaves], strict=True))
    totals: list[Any] = []
    for row in reversed(rows) if reverse else rows:
        item = pytree.tree_unflatten(list(row), structure)
        totals.append(combine_fn(totals[-1], item) if totals else item)
    columns = zip(*[pytree.tree_leaves(each) for each in totals], strict=True)
    stacks = [torch.stack(each[::-1] if reverse else each).movedim(0, dim) for each in columns]
    return pytree.tree_unflatten(stacks, structure)


def is_like(x: Any, first: Any, dim: int) -> bool:
    """With one row, the real one gives a view of its input."""
    is_tensor = isinstance(x, torch.Tensor) and x.ndim == first.ndim and -x.ndim <= dim < x.ndim
    return is_tensor and x.size(dim) == first.size(dim) > 1
