"""What NumPy does about a division by zero, an overflow and their kin: `numpy.errstate`."""

import warnings
from contextvars import ContextVar, Token
from typing import Any

import numpy
from numpy._core.umath import _extobj_contextvar, _make_extobj

from minidynamo.tensors.global_state import Switch
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.calls import unknown_call
from minidynamo.tracer.registry import model, model_of_each
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Object, Variable, new_object

ERRORS = ("divide", "over", "under", "invalid")
MODES = ("ignore", "warn", "raise", "call", "print", "log")


def error_mode(kind: Any) -> str:
    return numpy.geterr()[kind]  # type: ignore[literal-required]


def set_error_mode(kind: str, mode: Any) -> None:
    numpy.seterr(**{kind: mode})


def arithmetic_may_raise() -> bool:
    """Whether a floating-point error would be an exception, or a warning that is made one."""
    if not {*numpy.geterr().values()} <= {"ignore", "warn"}:
        return True
    return any(
        action == "error" and issubclass(RuntimeWarning, category)
        for action, _, category, _, _ in warnings.filters
    )


# `errstate` is inlined, as a `with` block or a decorator, down to the context variable that it
# sets. The token cannot be rebuilt: if the block does not end in its graph, the break moves up.


@model(_make_extobj)
def new_settings(trace: Trace, /, **modes: str | None) -> Variable:
    given = {kind: mode for kind, mode in modes.items() if mode is not None}
    wanted = dict.fromkeys(ERRORS if "all" in given else (), given.pop("all", "")) | given
    if not wanted.keys() <= {*ERRORS} or not {*wanted.values()} <= {*MODES}:
        raise unsupported("an errstate with these modes")
    return new_object(type(_extobj_contextvar.get()), **{".modes": Constant(wanted)})


@model_of_each(ContextVar.set, ContextVar.reset)
def set_modes(method: Any, trace: Trace, variable: Object, value: Object, /) -> Variable | None:
    """A token holds the modes as they were."""
    modes: Any = value.fields.get(".modes")
    if variable.real is not _extobj_contextvar or not modes:
        raise unknown_call(method)
    before = {kind: error_mode(kind) for kind in modes.real}
    for kind, mode in modes.real.items():
        trace.torch_state.set(Switch(error_mode, set_error_mode, (kind,)), mode)
    return new_object(Token, **{".modes": Constant(before)}) if method is ContextVar.set else None
