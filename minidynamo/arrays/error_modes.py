"""What NumPy does about a division by zero, an overflow and their kin: `numpy.errstate`."""

import functools
import warnings
from contextvars import ContextVar, Token
from typing import Any

import numpy
from numpy._core.umath import _extobj_contextvar, _make_extobj

from minidynamo.tensors.global_state import Switch
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.calls import unknown_call
from minidynamo.tracer.kinds import CONTEXT_VARIABLES
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Object, Variable, new_object

ERRORS = ("divide", "over", "under", "invalid")
MODES = ("ignore", "warn", "raise", "call", "print", "log")


def error_mode(kind: Any) -> str:
    return numpy.geterr()[kind]  # type: ignore[literal-required]


def set_error_mode(kind: str, mode: Any) -> None:
    numpy.seterr(**{kind: mode})


def heeded_errors() -> dict[str, str]:
    """The modes other than "ignore". Each call of a kernel asks, and `geterr` is slow."""
    return _heeded_under(_extobj_contextvar.get())


@functools.lru_cache(maxsize=8)
def _heeded_under(settings: object) -> dict[str, str]:
    """NumPy makes new settings for each change."""
    return {kind: str(mode) for kind, mode in numpy.geterr().items() if mode != "ignore"}


def arithmetic_may_raise() -> bool:
    """Whether a floating-point error would be an exception, or a warning that is made one."""
    for mode in heeded_errors().values():
        if mode != "warn":
            return True
    for rule in warnings.filters:
        if rule[0] == "error" and issubclass(RuntimeWarning, rule[2]):
            return True
    return False


# `errstate` is inlined, as a `with` block or a decorator, down to the context variable that it
# sets. The token cannot be rebuilt: if the block does not end in its graph, the break moves up.


@model(_make_extobj)
def new_settings(trace: Trace, /, **modes: str | None) -> Variable:
    given = {kind: mode for kind, mode in modes.items() if mode is not None}
    wanted = dict.fromkeys(ERRORS if "all" in given else (), given.pop("all", "")) | given
    if not wanted.keys() <= {*ERRORS} or not {*wanted.values()} <= {*MODES}:
        raise unsupported("an errstate with these modes")
    return new_object(type(_extobj_contextvar.get()), **{".modes": Constant(wanted)})


def set_modes(method: Any, trace: Trace, value: Variable) -> Variable | None:
    """A token holds the modes as they were."""
    modes: Any = isinstance(value, Object) and value.fields.get(".modes")
    if not modes:
        raise unknown_call(method)
    before = {kind: error_mode(kind) for kind in modes.real}
    for kind, mode in modes.real.items():
        trace.torch_state.set(Switch(error_mode, set_error_mode, (kind,)), mode)
    return new_object(Token, **{".modes": Constant(before)}) if method is ContextVar.set else None


CONTEXT_VARIABLES[_extobj_contextvar] = set_modes
