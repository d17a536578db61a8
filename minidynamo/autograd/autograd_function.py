"""Put a compiled backward graph into the real autograd graph (PyTorch: `CompiledFunction`).

The forward graph has already run when `Compiled.apply` is called, once for each stage. Where a
gradient passes from one stage to the next, the forward value may never have been stored. A
*token* stands in for it: a tensor of the right shape with a single element behind it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from minidynamo.autograd.backward import Stage
from minidynamo.autograd.replay import Replay
from minidynamo.autograd.saved_tensors import Footprint, footprints_of, restored
from minidynamo.tensors import refusal, torch_private


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *exits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Tensors inside `call` are hidden from autograd, so the results count as new.
        ctx.stage, ctx.replay, ctx.exits, saved, results, ports = call
        if any(map(torch_private.is_view, results)):
            plain = {id(each): torch_private.TensorBase.detach(each) for each in results}
            saved, results = ([plain.get(id(x), x) for x in each] for each in (saved, results))
        ctx.save_for_backward(*saved, *ports)
        ctx.footprints, ctx.result_footprints = footprints_of(saved), footprints_of(results)
        ctx.set_materialize_grads(False)
        return *results, *ports

    @staticmethod
    @torch_private.hidden_from_dynamo
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        stage: Stage = ctx.stage
        replay: Replay = ctx.replay
        unpacked = _unpack(ctx)
        missing = [each is None for each in gradients]
        if all(missing) and not stage.states:
            return (None,) * len(ctx.needs_input_grad)
        saved = restored(unpacked[: len(stage.saved)], ctx.footprints)
        reason = _reason_for_eager(stage, gradients, ctx.result_footprints)
        if stage.states and not reason:
            reason = _reason_for_python(stage, replay, missing)
        if reason:
            # A second-order term leads to a result of this very stage only if it was saved.
            own = {x.output_nr: x for x in unpacked if x is not None and x.grad_fn is ctx}
            return None, *replay.run_stage(stage, reason, saved, gradients, own, ctx.exits)
        gradients = _with_zeros(ctx, gradients) if any(missing) else gradients
        inputs = [*replay.numbers, *saved, *gradients[: len(stage.tangents)]]
        del saved, unpacked
        ctx.maybe_clear_saved_tensors()  # Unless the graph is kept for another backward pass.
        with torch_private.without_autocast():
            return None, *stage.compiled(inputs)


attach = super(torch.autograd.Function, Compiled).apply
"""`Compiled.apply` without its tests for torch.func, under which no compiled graph runs."""


class Reentrant(torch.autograd.Function):
    """The stage of a checkpoint with `use_reentrant=True`. It acts as torch's own node does."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], leaves: Any, *seen: torch.Tensor) -> Any:
        ctx.leaves = leaves
        return Compiled.forward(ctx, call)

    @staticmethod
    @torch_private.hidden_from_dynamo
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if not torch_private.backward_fills_every_grad():
            CheckpointFunction.backward(ctx)  # It raises, in torch's words.
        with torch.no_grad():
            _, *found = Compiled.backward(ctx, *_with_zeros(ctx, gradients))
            of_leaves = itertools.compress(found, ctx.stage.unseen)
            filled = [x for x in zip(ctx.leaves, of_leaves, strict=True) if x[1] is not None]
            torch.autograd.backward([leaf for leaf, _ in filled], [each for _, each in filled])
        return None, None, *itertools.compress(found, (not each for each in ctx.stage.unseen))


def _unpack(ctx: Any) -> Sequence[Any]:
    """The saved tensors. Unless it keeps the graph, this pass frees them."""
    unpacked = ctx.for_later_passes if hasattr(ctx, "for_later_passes") else ctx.saved_tensors
    if torch_private.backward_keeps_graph():
        return unpacked
    if ctx.stage.runs_only_once:
        ctx.replay = None
    else:
        ctx.for_later_passes = [x if x is None else x.detach() for x in unpacked]
    return unpacked


def _with_zeros(ctx: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    """For each result that has no gradient. The ports, which come last, keep their None."""
    filled = list(gradients)
    for place, (size, _, dtype, device, _) in enumerate(ctx.result_footprints):
        if filled[place] is None:
            filled[place] = torch.zeros(size, dtype=dtype, device=device)
    return tuple(filled)


def _reason_for_eager(
    stage: Stage, gradients: Sequence[Any], results: list[Footprint]
) -> str | None:
    if torch.is_grad_enabled():
        return "the backward pass is itself being differentiated"
    if torch.is_anomaly_enabled():
        return "anomaly mode must see each derivative"
    for each, (node, _), result in zip(gradients, stage.tangents, results, strict=False):
        size, _, dtype, device, _ = result
        if each is None:
            takes_zeros = getattr(node, "materializes", False)  # Others may not take 0 for None.
            if len(torch_private.results_of(node)) > 1 and not takes_zeros:
                return "only some results of one op have a gradient"
        elif type(each) is not torch.Tensor or torch_private.is_batched(each) or refusal(each):
            return "a gradient is not a plain tensor"
        elif (each.shape, each.dtype, each.device) != (size, dtype, device):
            return "a hook has assigned to the data of a gradient"
    return None


def _reason_for_python(stage: Stage, replay: Replay, missing: list[bool]) -> str | None:
    if not all(missing[len(stage.tangents) :]):
        return "a second-order term leads to a hook or an autograd.Function"
    if all(missing):
        return "a hook or an autograd.Function is given None for a gradient"
    if not replay.is_as_traced(stage):
        return "what a hook or an autograd.Function reads has changed since the forward pass"
    return None
