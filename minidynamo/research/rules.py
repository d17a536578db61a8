"""Rules of the user's own, which say what kernels compute for an op."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from minidynamo.codegen import decompositions
from minidynamo.codegen.sizes import hint, shape_of
from minidynamo.codegen.values import Unsupported, Value
from minidynamo.errors import blaming
from minidynamo.plugins import NAMES
from minidynamo.research.tables import tables
from minidynamo.tensors.operators import values_in
from minidynamo.tensors.torch_private import OpOverload, op_of_custom

Function = TypeVar("Function", bound=Callable[..., Any])


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Register `rule(out, *args, **kwargs)` as what kernels compute for ATen or custom ops.

    `out` is a fake of the result, and each tensor among the arguments is a lazy `Value`.
    """
    return _registering(decompositions.decomposes, ops)


def elementwise(*ops: Any, numbers: int = 0) -> Callable[[Function], Function]:
    """Register `formula(*args, **kwargs)`, whose tensors arrive in the dtype to compute in.

    So do the first `numbers` arguments if they are Python numbers, as in `x + 1`.
    """
    kind = functools.partial(decompositions.elementwise, numbers=numbers)
    return _registering(kind, ops)


def _registering(kind: Callable[..., Any], given: Any) -> Callable[[Function], Function]:
    ops = [op_of_custom(op) if isinstance(op, torch.library.CustomOpDef) else op for op in given]
    for op in ops:
        if not isinstance(op, OpOverload):
            raise TypeError(
                "a rule is for one overload, such as torch.ops.aten.add.Tensor, or for a "
                f"torch.library.custom_op, not for {op!r}"
            )

    def decorate(function: Function) -> Function:
        tables()  # A plug-in that loaded later would replace the rule with its own.
        kind(*ops)(function)
        for op in ops:
            rule = decompositions.RULES[op]
            decompositions.RULES[op] = functools.partial(_run_rule, function, rule)
        return function

    return decorate


def _run_rule(function: Any, rule: Any, out: Any, /, *args: Any, **kwargs: Any) -> Any:
    with blaming("the rule", function, but=(Unsupported,)):
        if (result := rule(out, *args, **kwargs)) is None:
            raise TypeError("it returned None")
        for value, fake in zip(values_in(result), values_in(out), strict=True):
            if isinstance(value, Value) and fake is not None:
                got, wanted = ([*map(hint, shape)] for shape in (value.shape, shape_of(fake)))
                if np.broadcast_shapes(got, wanted) != tuple(wanted):
                    raise ValueError(f"its result has the shape {got}, and the op's has {wanted}")
        return result


NAMES.update(decomposes=decomposes, elementwise=elementwise)
