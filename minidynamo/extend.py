"""Teach minidynamo from outside: rules for ops, primitives, and handlers for instructions.

These add to the tables that the package itself fills. docs/extending.md has an example of each.
What is registered applies to all that is compiled afterwards.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from minidynamo.api import reset
from minidynamo.codegen import decompositions
from minidynamo.codegen.fusion import default_policy as default_fusion_policy
from minidynamo.codegen.loops import Kernel, Statement
from minidynamo.codegen.ops import OPS
from minidynamo.codegen.sizes import hint, shape_of
from minidynamo.codegen.source import EXTRA_NAMES
from minidynamo.codegen.values import Unsupported, Value, apply, reduce, squeeze, where
from minidynamo.errors import blaming
from minidynamo.lowering import lower
from minidynamo.research.loop_passes import rewrite
from minidynamo.research.primitives import primitive
from minidynamo.tensors.operators import values_in
from minidynamo.tensors.torch_private import OpOverload
from minidynamo.tracer import breaks
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.opcodes import table
from minidynamo.tracer.opcodes.table import apply as call
from minidynamo.tracer.values import Constant

__all__ = [
    "Constant",
    "Frame",
    "Kernel",
    "Statement",
    "Unsupported",
    "Value",
    "apply",
    "call",
    "decomposes",
    "default_fusion_policy",
    "elementwise",
    "lower",
    "opcode",
    "opcodes",
    "primitive",
    "reduce",
    "rewrite",
    "squeeze",
    "temporarily",
    "where",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Register `rule(out, *args, **kwargs)` as what kernels compute for ATen or custom ops.

    `out` is a fake of the result, and each tensor among the arguments is a lazy `Value`.
    """
    return _registering(decompositions.decomposes, _overloads(ops))


def elementwise(*ops: Any, numbers: int = 0) -> Callable[[Function], Function]:
    """Register `formula(*args, **kwargs)`, whose tensors arrive in the dtype to compute in.

    So do the first `numbers` arguments if they are Python numbers, as in `x + 1`.
    """
    kind = functools.partial(decompositions.elementwise, numbers=numbers)
    return _registering(kind, _overloads(ops))


def _overloads(ops: tuple[Any, ...]) -> list[Any]:
    found = []
    for op in ops:
        op = getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op
        if not isinstance(op, OpOverload):
            raise TypeError(
                "a rule is for one overload, such as torch.ops.aten.add.Tensor, or for a "
                f"torch.library.custom_op, not for {op!r}"
            )
        found.append(op)
    return found


def _registering(kind: Callable[..., Any], ops: list[Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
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


def opcodes() -> dict[str, Callable[[Frame, Any], Any]]:
    """The handler of each instruction, by name. Its docstring gives its effect on the stack."""
    return dict(table.HANDLERS)


def opcode(name: str) -> Callable[[Function], Function]:
    """Register `handler(frame, argument)` as what the tracer does at an instruction."""
    if name not in table.HANDLERS:
        raise ValueError(f"unknown instruction {name!r}; they are {', '.join(sorted(opcodes()))}")

    def decorate(handler: Function) -> Function:
        @functools.wraps(handler)
        def blamed(frame: Frame, argument: Any) -> Any:
            try:
                with blaming("the handler", handler, but=(RecursionError, Unsupported)):
                    return handler(frame, argument)
            except Unsupported as unsupported:
                raise breaks.Unsupported(breaks.Break.PYTHON, str(unsupported)) from None

        table.HANDLERS[name] = blamed
        return handler

    return decorate


@contextlib.contextmanager
def temporarily() -> Iterator[None]:
    """Undo the registrations that are made inside the block, and forget all compiled code."""
    tables: list[dict[Any, Any]] = [decompositions.RULES, OPS, EXTRA_NAMES, table.HANDLERS]
    saved = [dict(each) for each in tables]
    reset()
    try:
        yield
    finally:
        for each, entries in zip(tables, saved, strict=True):
            for key in each.keys() - entries.keys():
                del each[key]
            each.update(entries)
        reset()
