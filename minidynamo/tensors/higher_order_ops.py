"""Ops that a torch-level graph uses to enter and leave inference mode."""

from typing import Any

import torch

from minidynamo.tensors import torch_private


@torch.fx.node.has_side_effect
def enter_inference_mode(mode: bool = True) -> Any:
    """Enter `torch.inference_mode(mode)`. Returns the token with which to leave it."""
    token = torch_private.InferenceMode(mode)
    token.__enter__()
    return token


@torch.fx.node.has_side_effect
def exit_inference_mode(token: Any) -> None:
    token.__exit__(None, None, None)
