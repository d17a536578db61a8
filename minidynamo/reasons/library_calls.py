"""Reword a break that happened inside a library, so that it names the call on the user's line."""

from typing import Any

from minidynamo.cache.skip_rules import MINIDYNAMO
from minidynamo.reasons.public_names import is_of_a_library, public_name, unwrapped
from minidynamo.tracer import calls
from minidynamo.tracer.breaks import REWORDINGS, Break, Unsupported
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.values import Lazy, Object, Variable

# These only pass a call on to something else that the user chose.
GLUE = (
    *("Module._wrapped_call_impl", "Module._call_impl", "Sequential.forward", "call_partial"),
    *("context_decorator.", "_GeneratorContextManager."),
)
# A user writes the name of the class, and not one of these.
UNWRITTEN = ("__init__", "__call__", "__enter__", "__exit__", "forward")
# What these say about a library's insides is nothing that its user can mend.
ABOUT_PYTHON = (Break.UNKNOWN_CALL, Break.PYTHON, Break.OUTSIDE_ITERATOR, Break.CACHE_MISS)
ABOUT_DATA = (Break.DATA_BRANCH, Break.TENSOR_DATA)
WRITTEN_IN_C = "is written in C and may have side effects"
MODULE_HOOK = "a module with a hook from register_full_backward_hook() or its like is not traced"


def reword(failure: Unsupported) -> tuple[Break, str]:
    kind, reason = failure.kind, failure.reason
    caller, inside = split_at_users_call(failure.frames)
    real = written_callee(failure, caller, inside)
    if real is None or not is_of_a_library(real) or (inside and is_polyfill(inside[0])):
        return kind, reason
    name = f"{public_name(real)}()"
    if any(frame.program.code.co_qualname.startswith("BackwardHook.") for frame in inside):
        return Break.LIBRARY_CALL, MODULE_HOOK
    if kind is Break.REQUESTED and "disable" in reason and is_disabled_by_torch(real, inside):
        return Break.LIBRARY_CALL, f"{name} is not traced"
    if kind is Break.UNKNOWN_CALL and reason.endswith(WRITTEN_IN_C) and not inside:
        return kind, f"{name} {WRITTEN_IN_C}"
    if (inside and kind in ABOUT_PYTHON) or reason.endswith("is never traced"):
        return Break.LIBRARY_CALL, f"{name} is not traced"
    if inside and kind in ABOUT_DATA:
        needed = "arrays" if name.startswith("numpy.") else "tensors"
        return Break.LIBRARY_CALL, f"{name} is not traced, because it needs real {needed}"
    if inside and kind in (Break.TENSOR_OP, Break.ARRAY_OP):
        return kind, f"in {name}, {reason}"
    return kind, reason


def split_at_users_call(frames: list[Frame]) -> tuple[Frame, list[Frame]]:
    """The user's last frame, or glue that it called, and the frames of libraries within that."""
    place = max((at for at, frame in enumerate(frames) if not frame.is_library), default=0)
    while place + 1 < len(frames) and frames[place + 1].program.code.co_qualname.startswith(GLUE):
        place += 1
    return frames[place], frames[place + 1 :]


def written_callee(failure: Unsupported, caller: Frame, inside: list[Frame]) -> Any:
    """The real function or class that the user named, or None."""
    callee, *args = failure.calls.get(caller) or [None]
    if inside and (callee is None or real_of(callee) is next):  # A generator was resumed.
        callee, args = inside[0].function, []
    if isinstance(callee, Object) and callee.cls in calls.BOUND:
        fields = callee.fields
        callee, args = fields.get("__func__"), [fields.get("__self__")]
    real = real_of(callee)
    if real is not None and not hasattr(real, "__qualname__"):  # An object with a `__call__`.
        return type(real)
    if inside and args and args[0] and getattr(real, "__name__", None) in UNWRITTEN:
        owner = type(args[0].real) if isinstance(args[0], Lazy) else args[0].cls
        return owner if is_of_a_library(owner) else real
    return real


def real_of(value: Variable | None) -> Any:
    """For a function that traced code made, the real one in whose code it is defined."""
    if isinstance(value, Object) and not value.source:
        maker = value.fields.get(".globals of")
        return real_of(maker) if maker else value.cls
    return getattr(value, "real", None)


def is_polyfill(frame: Frame) -> bool:
    return frame.program.code.co_filename.startswith(MINIDYNAMO)


def is_disabled_by_torch(real: Any, inside: list[Frame]) -> bool:
    """The callee itself, or something that it calls. torch has a private decorator for that."""
    if inside and inside[-1].program.code.co_qualname.startswith("_disable_dynamo."):
        return True
    return unwrapped(real) is not real and is_of_a_library(unwrapped(real))


REWORDINGS["libraries"] = reword
