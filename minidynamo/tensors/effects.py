"""What an op does besides returning a result: what the tracer and every pass must preserve."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.tensors import operators, torch_private
from minidynamo.tensors.custom_ops import CUSTOM_OPS
from minidynamo.tensors.fake_tensor import Storage
from minidynamo.tensors.size_rules import rule_for


@dataclass(frozen=True)
class Effects:
    written: frozenset[Storage] = frozenset()
    random: bool = False
    may_raise: bool = False
    """It can fail for some data, as a bad index or an integer division by zero does."""
    opaque: bool = False
    """It is a custom op that may have effects of its own."""
    warned: bool = False
    in_part: bool = False
    """It may write to only some elements of their memory."""

    def __or__(self, other: "Effects") -> "Effects":
        return Effects(*map(operator.or_, vars(self).values(), vars(other).values()))


NO_EFFECTS = Effects()

# They store only some of the elements of the tensor that they write to.
SELECTIVE = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "index_fill_", "put_"}
SELECTIVE |= {"index_reduce_", "scatter_", "scatter_add_", "scatter_reduce_", "tril_", "triu_"}
SELECTIVE |= {"masked_fill_", "masked_scatter_", "embedding_renorm_"}
_RAISE_FOR_SOME_DTYPES = {"masked_fill", "div", "floor_divide", "remainder", "fmod"}


def effects_of(op: Any, args: Any, kwargs: Any) -> Effects:
    """The effects of one call of an ATen or custom op on fake tensors."""
    targets = operators.written_tensors(op, args, kwargs)
    written = frozenset(each.fake_storage for each in targets)
    if op.namespace != "aten":
        only_computes = CUSTOM_OPS.find("only computes")
        is_plain = bool(only_computes and only_computes(op))  # It may still draw random numbers.
        return Effects(written, random=is_plain, may_raise=True, opaque=not is_plain)
    random, raises = is_random(op, args, kwargs), may_raise(op, args, kwargs)
    if not (written or random or raises):
        return NO_EFFECTS
    in_part = operators.name_of(op) in SELECTIVE or any(map(torch_private.is_view, targets))
    return Effects(written, random, raises, in_part=in_part)


def is_random(op: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = operators.bind(op, args, kwargs)
    return (arguments.get("dropout_p") == 0) is not True and arguments.get("train") is not False


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.default_generator.get_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def may_raise(op: Any, args: Any, kwargs: Any) -> bool:
    """An op is safe only if it is known to be: a view, or one whose rule says so."""
    if operators.is_view(op) or operators.changes_layout(op):
        return False
    rule, name = rule_for(op), operators.name_of(op).removesuffix("_")
    if rule is None or rule.may_raise:
        return name != "index_put" or not is_masked_fill(*args[1:3])
    return name in _RAISE_FOR_SOME_DTYPES and _has_risky_dtypes(name, args, kwargs)


def is_masked_fill(indices: Any, values: Any) -> bool:
    """Whether an `index_put` is `x[mask] = number`."""
    is_mask = len(indices) == 1 and indices[0] is not None and indices[0].dtype is torch.bool
    return is_mask and not values.shape


def _has_risky_dtypes(name: str, args: Any, kwargs: Any) -> bool:
    if name == "masked_fill":  # It reads a tensor's value as a number, which may overflow.
        return isinstance(args[2], torch.Tensor) and args[2].dtype != args[0].dtype
    if (name == "div" and not kwargs.get("rounding_mode")) or any(map(_is_inexact, args[:2])):
        return False
    return not isinstance(args[1], int) or args[1] == 0


def _is_inexact(operand: Any) -> bool:
    if isinstance(operand, torch.Tensor):
        return operand.dtype.is_floating_point or operand.dtype.is_complex
    return isinstance(operand, float | torch.SymFloat)
