"""Primitives of the user's own in the loop IR."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.fx import GraphModule

from minidynamo.codegen.compiler import AROUND_GENERATION
from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.ops import FOLDS, OPS, Op
from minidynamo.codegen.scheduler import GraphScheduler
from minidynamo.codegen.source import EXTRA_NAMES
from minidynamo.codegen.values import Value, apply
from minidynamo.errors import blaming
from minidynamo.plugins import NAMES
from minidynamo.research import targets  # noqa: F401  It leaves to ATen what has no spelling.
from minidynamo.research.loop_passes import OTHER_OPS

BUILT_IN = frozenset(OPS)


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
    if name in (*BUILT_IN, *FOLDS, *OTHER_OPS):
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
        EXTRA_NAMES[numpy] = function if isinstance(function, np.ufunc) else blamed
    try:
        spelled = [
            numpy,
            *(text.format(*"0123456789", f=f) for text in (c, triton) for f in ("", "f")),
        ]
    except (LookupError, ValueError) as error:
        raise ValueError(f"a spelling of {name} has a bad placeholder: {error}") from None
    for word in re.findall(r"[A-Za-z_]\w*", " ".join(spelled)):
        EXTRA_NAMES.setdefault(word, None)
    OPS[name] = Op(numpy, c, triton, cost, cost, gives_bool=gives_bool, floats_only=floats_only)

    def applied(*operands: Any) -> Value:
        if isinstance(function, np.ufunc) and function.nin != len(operands):
            raise TypeError(
                f"{name} got {len(operands)} operands, but {numpy} takes {function.nin}"
            )
        return apply(name, *operands)

    return applied


def _blame(
    module: GraphModule, scheduler: GraphScheduler
) -> contextlib.AbstractContextManager[None]:
    """Spellings are pasted into kernels, so one that fails to build is no fault of ours."""
    used = (each.op for step in scheduler.steps if isinstance(step, Kernel) for each in step.body)
    theirs = ", ".join(sorted({op for op in used if op in OPS} - BUILT_IN))
    return blaming("a kernel with the primitive", theirs) if theirs else contextlib.nullcontext()


AROUND_GENERATION["primitives"] = _blame
NAMES["primitive"] = primitive
