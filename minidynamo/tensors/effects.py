"""What an op does besides returning a result: what the tracer and every pass must preserve."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.tensors import operators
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

    def __or__(self, other: "Effects") -> "Effects":
        return Effects(*map(operator.or_, vars(self).values(), vars(other).values()))


NO_EFFECTS = Effects()

_RAISE_FOR_SOME_DTYPES = {"masked_fill", "div", "floor_divide", "remainder", "fmod"}


def effects_of(op: Any, args: Any, kwargs: Any) -> Effects:
    """The effects of one call of an ATen or custom op on fake tensors."""
    written = frozenset(each.fake_storage for each in operators.written_tensors(op, args, kwargs))
    if op.namespace != "aten":
        only_computes = CUSTOM_OPS.find("only computes")
        is_plain = bool(only_computes and only_computes(op))  # It may still draw random numbers.
        return Effects(written, random=is_plain, may_raise=True, opaque=not is_plain)
    random, raises = is_random(op, args, kwargs), may_raise(op, args, kwargs)
    return Effects(written, random, raises) if written or random or raises else NO_EFFECTS


def is_random(op: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = operators.bind(op, args, kwargs)
    return (arguments.get("dropout_p") == 0) is not True and arguments.get("train") is not False


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


def may_raise(op: Any, args: Any, kwargs: Any) -> bool:
    """An op is safe only if it is known to be: a view, or one whose rule says so."""
    if operators.is_view(op) or operators.changes_layout(op):
        return False
    rule = rule_for(op)
    if rule is None or rule.may_raise:
        return True
    name = operators.name_of(op).removesuffix("_")
    return name in _RAISE_FOR_SOME_DTYPES and _has_risky_dtypes(name, args, kwargs)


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
