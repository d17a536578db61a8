"""What lowering records for the layers that write: batch norm, and dropout's mask."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from minidynamo.lowering.graphs import AtenGraphBuilder, metadata_of
from minidynamo.lowering.recorder import TWINS
from minidynamo.tensors import torch_private
from minidynamo.tensors.operators import aten
from minidynamo.tensors.view_rules import permute


def batch_norm(builder: AtenGraphBuilder, *args: Any) -> Any:
    return builder.call(aten._native_batch_norm_legit_functional.default, *args)


def cudnn_batch_norm(builder: AtenGraphBuilder, *args: Any) -> Any:
    """Its twin is always training, and has no argument for that."""
    return builder.call(aten._batch_norm_with_update_functional.default, *args[:5], *args[6:])


def draw_mask(
    builder: AtenGraphBuilder, target: Node, probability: Any = 0.5, generator: None = None
) -> Node | None:
    """Dropout's mask, as booleans: a quarter of the bytes to keep for the backward pass."""
    x = replace(metadata_of(target), dtype=torch.bool)
    if not x.is_dense():
        return None
    if x.is_contiguous() or not _draws_in_memory_order(x.device):
        return builder.call(aten.bernoulli.p, builder.empty_like(x), probability)
    order = x.order()[::-1]
    mask = builder.call(aten.bernoulli.p, builder.empty_like(permute(x, order)), probability)
    return builder.call(aten.permute.default, mask, [*map(order.index, range(x.rank))])


@functools.cache
def _draws_in_memory_order(device: torch.device) -> bool:
    """Whether `bernoulli_` fills a transposed tensor along its memory. Builds of torch differ."""

    def draw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.bernoulli_(0.5, generator=torch.Generator(device).manual_seed(0))

    with torch_private.without_dispatch_to_python():
        plain, other = (torch.empty(8, 8, device=device) for _ in range(2))
        return torch.equal(draw(plain), draw(other.t()).t())


TWINS["aten.native_batch_norm.default"] = batch_norm
TWINS["aten.cudnn_batch_norm.default"] = cudnn_batch_norm
TWINS["aten.bernoulli_.float"] = draw_mask
