"""What NumPy does about a division by zero, an overflow and their kin: `numpy.errstate`."""

import warnings
from typing import Any

import numpy

from minidynamo.tensors.global_state import Switch
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.registry import model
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


# A real `errstate` holds a token that cannot be rebuilt, so a `with` block must end in its graph.
# If it does not, the object outlives the trace, and the break moves up to where it is made.


@model(numpy.errstate)
def new_errstate(trace: Trace, /, **modes: str) -> Variable:
    wanted = dict.fromkeys(ERRORS if "all" in modes else (), modes.pop("all", ""))
    wanted |= modes
    if not wanted.keys() <= {*ERRORS} or not {*wanted.values()} <= {*MODES}:
        raise Unsupported(Break.RAISES, "errstate() does not know these modes")
    return new_object(numpy.errstate, **{".modes": Constant(wanted), ".before": None})


def set_modes(trace: Trace, modes: Any) -> Constant:
    """Returns the modes as they were."""
    before = {kind: error_mode(kind) for kind in modes.real}
    for kind, mode in modes.real.items():
        trace.torch_state.set(Switch(error_mode, set_error_mode, (kind,)), mode)
    return Constant(before)


@model(numpy.errstate.__enter__)
def enter(trace: Trace, state: Object, /) -> None:
    if state.source or state.fields[".before"]:
        raise unsupported("an errstate that was made outside this graph, or used before,")
    state.fields[".before"] = set_modes(trace, state.fields[".modes"])


@model(numpy.errstate.__exit__)
def leave(trace: Trace, state: Object, /, *exception: Variable) -> None:
    if state.source or not state.fields[".before"]:
        raise unsupported("leaving an errstate that began before this graph")
    set_modes(trace, state.fields[".before"])
