"""Selective checkpoints: `context_fn=`, with `create_selective_checkpoint_contexts`.

Eager asks the policy about each ATen op in each call. Here the policy is traced, once for each op,
so that what it reads is guarded, and a side effect of it breaks the graph.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    create_selective_checkpoint_contexts,
)

from minidynamo.autograd.subgraphs import SubgraphBuilder, refuse, speculate
from minidynamo.tensors import FakeMode, FakeTensor, torch_private
from minidynamo.tensors.effects import is_random
from minidynamo.tensors.operators import aten, map_values, tensors_in
from minidynamo.tracer import data
from minidynamo.tracer.values import Constant, Variable

Saves = tuple[tuple[str, int], ...]
"""Each op whose results are kept, and how many calls of it come before that one."""
_SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_MODES = tuple(map(type, create_selective_checkpoint_contexts([])))


def picker(saves: Saves) -> Callable[[Any], bool]:
    """A function to call on each op in turn, which says whether that one is kept."""
    counts, wanted = Counter[str](), set(saves)

    def is_saved(op: Any) -> bool:
        counts[str(op)] += 1
        return (str(op), counts[str(op)] - 1) in wanted

    return is_saved


def contexts_for(saves: Saves) -> Any:
    """For a backend that runs the checkpoint as it is. Older torch asks in both passes."""
    pickers = picker(saves), picker(saves)
    return create_selective_checkpoint_contexts(
        lambda ctx, op, *_, **__: pickers[ctx.is_recompute](op)
    )


class _Noter:
    """An observer of the fake mode, which keeps each op with its arguments and result."""

    def __init__(self, inner: Any) -> None:
        self.inner, self.ops = inner, list[Any]()

    def constant(self, fake: FakeTensor, real: torch.Tensor) -> None:
        """That is no op."""

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = self.inner.run_op(op, args, kwargs)
        if op is not aten.detach.default:  # Nor does torch ask about that.
            self.ops.append((op, args, kwargs, result))
        return result


@contextlib.contextmanager
def noting_ops(mode: FakeMode, is_wanted: bool) -> Iterator[list[Any]]:
    outer, noter = mode.observer, _Noter(mode.observer or mode)
    mode.observer = noter if is_wanted else outer
    try:
        yield noter.ops
    finally:
        mode.observer = outer


def ask_policy(body: SubgraphBuilder, context_fn: Variable, ops: list[Any]) -> Saves:
    """Which of the ops that `body` has run are kept."""
    scratch = SubgraphBuilder(body.parent)

    def variable(value: Any) -> Variable:
        if isinstance(value, FakeTensor):
            return scratch.parameter("x", value)
        return (
            Constant(value)
            if isinstance(value, torch_private.OpOverload)
            else data.from_python(value)
        )

    calls = data.from_python(map_values(variable, list(ops)))
    verdicts = data.to_python(body.trace, speculate(scratch, Constant(_ask), [context_fn, calls]))
    if verdicts is None or scratch.op_count:
        raise refuse(
            "its context_fn does more than choose what create_selective_checkpoint_contexts saves"
        )
    counts, saves, draws = Counter[str](), [], set()
    for (op, args, kwargs, result), is_saved in zip(ops, verdicts, strict=True):
        if is_saved and any(each.fake_storage in body.written for each in tensors_in(result)):
            raise refuse(f"it writes to the result of {op}, which its policy saves")
        draws |= {is_saved} if is_random(op, args, kwargs) else set()
        saves += [(str(op), counts[str(op)])] if is_saved else []
        counts[str(op)] += 1
    if len(draws) > 1:
        raise refuse(
            "its policy saves only some random numbers, so it draws others the second time"
        )
    return tuple(saves)


def _ask(context_fn: Any, calls: list[Any]) -> list[bool] | None:
    """This is traced."""
    forward, again = context_fn()
    if type(forward) is type(again) is contextlib.nullcontext:
        return [False] * len(calls)
    if (type(forward), type(again)) != _MODES:
        return None
    verdicts = []
    for op, args, kwargs, result in calls:
        context = SelectiveCheckpointContext(is_recompute=False)
        if hasattr(context, "op_output"):
            context.op_output = result
        verdict = forward.policy_fn(context, op, *args, **kwargs)
        verdicts.append(verdict is True or verdict in _SAVING)
    return verdicts
