"""Ops that a torch-level graph uses to mark a region: inference mode and checkpointing."""

from typing import Any

import torch
import torch.utils.checkpoint

from minidynamo.tensors import torch_private
from minidynamo.tensors.fake_tensor import FakeTensor


@torch.fx.node.has_side_effect
def enter_inference_mode(mode: bool = True) -> Any:
    """Enter `torch.inference_mode(mode)`. Returns the token with which to leave it."""
    token = torch_private.InferenceMode(mode)
    token.__enter__()
    return token


@torch.fx.node.has_side_effect
def exit_inference_mode(token: Any) -> None:
    token.__exit__(None, None, None)


def checkpoint(body: Any, *args: Any) -> tuple[Any, ...]:
    """A higher-order op: run the graph `body`, and run it again in the backward pass.

    On fake tensors there is nothing to save, so the body just runs. Lowering recognises this op
    and leaves the recomputation to the partitioner.
    """
    if any(isinstance(each, FakeTensor) for each in args) or not torch.is_grad_enabled():
        return body(*args)
    return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False)
