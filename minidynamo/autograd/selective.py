"""Selective checkpoints: `context_fn=`, with `create_selective_checkpoint_contexts`.

Eager asks the policy about each ATen op in each call. Here the policy is traced, once for each op,
so that what it reads is guarded, and a side effect of it breaks the graph.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.checkpoint import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    create_selective_checkpoint_contexts,
)

from minidynamo.autograd.subgraphs import SubgraphBuilder, refuse, speculate
from minidynamo.autograd.tapes import TapedOp
from minidynamo.tensors import FakeTensor, torch_private
from minidynamo.tensors.effects import is_random
from minidynamo.tensors.operators import aten, map_values, tensors_in
from minidynamo.tracer import data
from minidynamo.tracer.registry import pure
from minidynamo.tracer.values import Constant, Variable

Saves = tuple[tuple[str, int], ...]
"""Each op whose results are kept, and how many calls of it come before that one."""
_SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_MODES = tuple(map(type, create_selective_checkpoint_contexts([])))
pure(torch_private.OpOverload.__str__)  # A policy may ask whether `"mm" in str(op)`.


def numbering() -> Callable[[Any], tuple[str, int]]:
    """A function to call on each op in turn, which gives its entry in `Saves`."""
    counters = defaultdict[str, Iterator[int]](itertools.count)
    return lambda op: (str(op), next(counters[str(op)]))


def contexts_for(saves: Saves) -> Any:
    """For a backend that runs the checkpoint as it is. Older torch asks in both passes."""
    numbers = numbering(), numbering()
    return create_selective_checkpoint_contexts(
        lambda context, op, *args, **kwargs: numbers[context.is_recompute](op) in saves
    )


def ask_policy(body: SubgraphBuilder, context_fn: Variable, taped: list[TapedOp]) -> Saves:
    """Which of the ops that `body` has run are kept."""
    scratch = SubgraphBuilder(body.parent)

    def variable(value: Any) -> Variable:
        if isinstance(value, FakeTensor):
            return scratch.parameter("x", value)
        is_op = isinstance(value, torch_private.OpOverload)
        return Constant(value) if is_op else data.from_python(value)

    ops = [each for each in taped if each.op is not aten.detach.default]  # Nor does torch ask.
    asked = data.from_python(map_values(variable, [*map(tuple, ops)]))
    verdicts = data.to_python(body.trace, speculate(scratch, Constant(_ask), [context_fn, asked]))
    if verdicts is None or scratch.op_count:
        raise refuse("its context_fn does more than choose what is saved")
    for op, _, _, result, _ in itertools.compress(ops, verdicts):
        if any(each.fake_storage in body.written for each in tensors_in(result)):
            raise refuse(f"it writes to the result of {op}, which its policy saves")
    if len(set(itertools.compress(verdicts, (is_random(*each[:3]) for each in ops)))) > 1:
        raise refuse("its policy saves only some random ops, so the others would draw anew")
    return tuple(itertools.compress(map(numbering(), (each.op for each in ops)), verdicts))


def _ask(context_fn: Any, ops: list[Any]) -> list[bool] | None:
    """This is traced."""
    forward, again = context_fn()
    if type(forward) is type(again) is contextlib.nullcontext:
        return [False] * len(ops)
    if (type(forward), type(again)) != _MODES:
        return None
    verdicts = []
    for op, args, kwargs, result, _ in ops:
        context = SelectiveCheckpointContext(is_recompute=False)
        if hasattr(context, "op_output"):
            context.op_output = result
        verdict = forward.policy_fn(context, op, *args, **kwargs)
        verdicts.append(verdict is True or verdict in _SAVING)
    return verdicts
