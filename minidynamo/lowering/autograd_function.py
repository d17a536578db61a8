"""Put a compiled backward graph into the real autograd graph (PyTorch: `CompiledFunction`).

The forward graph has already run when `Compiled.apply` is called, once for each stage. Where a
gradient passes from one stage to the next, the forward value may never have been stored. A
*token* stands in for it: a tensor of the right shape with a single element behind it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.lowering.replay import Replay
from minidynamo.tensors import refusal, torch_private


@dataclass(frozen=True)
class Tangent:
    """An incoming gradient, as the backward graph expects it."""

    order: tuple[int, ...] | None
    """Its dimensions from outermost to innermost in memory. None if it is contiguous."""
    zero_if_missing: bool
    """False for one of several results of an op, whose derivative may treat None differently."""

    def arrange(self, gradient: torch.Tensor) -> torch.Tensor:
        if self.order is None:
            return gradient.contiguous()
        permuted = gradient.permute(self.order)
        if permuted.is_contiguous():
            return gradient
        return permuted.contiguous().permute([self.order.index(d) for d in range(len(self.order))])


@dataclass(frozen=True)
class CompiledStage:
    number: int
    tangents: tuple[Tangent, ...]
    backward: Callable[..., Sequence[Any]]
    """From a list of the symbols, the saved tensors and the tangents to each exit's gradient."""


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *exits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Tensors inside `call` are hidden from autograd, so the results count as new.
        ctx.stage, ctx.replay, ctx.numbers, saved, results = call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple([x.detach() if torch_private.is_view(x) else x for x in results])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        stage: CompiledStage = ctx.stage
        replay: Replay = ctx.replay
        saved = ctx.saved_tensors
        if saved and not torch_private.backward_keeps_graph():  # It can never run again.
            ctx.replay = None
        arrived = [each for each in gradients if each is not None]
        if not arrived:
            return (None,) * len(ctx.needs_input_grad)
        if reason := _reason_for_eager(stage, gradients, arrived):
            return None, *replay.run_stage(stage.number, gradients, reason)
        if len(arrived) < len(gradients):
            results = torch_private.forward_results_of(ctx)
            gradients = tuple(
                arrived[0].new_zeros(result.shape, dtype=result.dtype) if each is None else each
                for each, result in zip(gradients, results, strict=True)
            )
        inputs = [*ctx.numbers, *saved, *map(Tangent.arrange, stage.tangents, gradients)]
        del saved
        ctx.maybe_clear_saved_tensors()  # Unless the graph is kept for another backward pass.
        with torch_private.without_autocast():
            return None, *stage.backward(inputs)


attach = super(torch.autograd.Function, Compiled).apply
"""`Compiled.apply` without its tests for torch.func, under which no compiled graph runs."""


def _reason_for_eager(
    stage: CompiledStage, gradients: Sequence[Any], arrived: Sequence[Any]
) -> str | None:
    if torch.is_grad_enabled():
        return "the backward pass is itself being differentiated"
    for each in arrived:
        if (
            type(each) is not torch.Tensor
            or torch_private.is_batched_by_autograd(each)
            or refusal(each)
        ):
            return "a gradient is not a plain tensor"
    if len(arrived) < len(gradients):
        for each, tangent in zip(gradients, stage.tangents, strict=True):
            if each is None and not tangent.zero_if_missing:
                return "only some results of one op have a gradient"
    return None
