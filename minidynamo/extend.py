"""Teach minidynamo from outside: rules for ops, primitives, and handlers for instructions.

These add to the tables that the package itself fills. docs/extending.md has an example of each.
What is registered applies to all that is compiled afterwards.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from minidynamo.api import reset
from minidynamo.codegen import compiler, decompositions
from minidynamo.codegen.fusion import default_policy as default_fusion_policy
from minidynamo.codegen.loops import Kernel, Statement
from minidynamo.codegen.ops import FOLDS, OPS, Op
from minidynamo.codegen.sizes import hint, shape_of
from minidynamo.codegen.values import Unsupported, Value, apply, reduce, squeeze, where
from minidynamo.errors import blaming
from minidynamo.lowering import lower
from minidynamo.research.loop_passes import rewrite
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


def primitive(
    name: str,
    *,
    numpy: str | Callable[..., Any] = "",
    c: str = "",
    triton: str = "",
    gives_bool: bool = False,
    floats_only: bool = True,
    cost: float = 1.0,
) -> Callable[..., Value]:
    """Add an op to the loop IR, and return the function that applies it in a rule.

    `numpy` is a function that takes the operands and `out=`, or its name, as in "np.cbrt". `c` and
    `triton` are expressions of `{0}`, `{1}`, ..., and in C `{f}` is the suffix of float32. A target
    without a spelling leaves the op to ATen. `cost` is in nanoseconds for each element.
    """
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"the name of a primitive must be an identifier, not {name!r}")
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in primitive; choose another name")
    function: Any = numpy
    if isinstance(numpy, str) and numpy.startswith("np."):
        function = getattr(np, numpy[3:], None)
    if numpy and not callable(function):
        raise ValueError(f"numpy must be a function, or a name such as 'np.cbrt', not {numpy!r}")
    if not function:
        numpy = ""
    elif getattr(np, own_name := getattr(function, "__name__", ""), None) is function:
        numpy = f"np.{own_name}"
    else:  # Kernels call the loop of a ufunc directly, so it must stay one.
        numpy, blamed = f"{name}_in_numpy", blaming("the primitive", name)(function)
        compiler.HELPERS[numpy] = function if isinstance(function, np.ufunc) else blamed
    try:
        spelled = [
            numpy,
            *(text.format(*"0123456789", f=f) for text in (c, triton) for f in ("", "f")),
        ]
    except (LookupError, ValueError) as error:
        raise ValueError(f"a spelling of {name} has a bad placeholder: {error}") from None
    compiler.RESERVED.update(re.findall(r"[A-Za-z_]\w*", " ".join(spelled)))
    OPS[name] = Op(numpy, c, triton, cost, cost, gives_bool=gives_bool, floats_only=floats_only)

    def applied(*operands: Any) -> Value:
        if isinstance(function, np.ufunc) and function.nin != len(operands):
            raise TypeError(
                f"{name} got {len(operands)} operands, but {numpy} takes {function.nin}"
            )
        return apply(name, *operands)

    return applied


_BUILT_IN = {
    *compiler.BUILT_IN,
    *FOLDS,
    "load",
    "store",
    "constant",
    "argument",
    "position",
    "cast",
}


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
    tables: list[dict[Any, Any]] = [decompositions.RULES, OPS, compiler.HELPERS, table.HANDLERS]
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
