"""Why a graph ends early, and what the user can do about it (Dynamo: `exc.unimplemented`)."""

import enum
import re
from collections.abc import Callable
from typing import Any

from minidynamo.events.tracing import Location
from minidynamo.plugins import Table


class Break(enum.Enum):
    """The kinds of graph break. Each value is the remedy."""

    REQUESTED = "Remove the call of graph_break() or disable() if the break is not wanted."
    DATA_BRANCH = (
        "Compute both sides and choose with torch.where or numpy.where, or move the branch out "
        "of the compiled function."
    )
    TENSOR_DATA = (
        "Keep the value in a tensor or array, with a shape that does not depend on data. If "
        "the real tensor is needed, use it before or after the compiled function."
    )
    TENSOR_KIND = "Pass an ordinary dense tensor or numeric array, or use this one outside."
    TENSOR_OP = (
        "If the op fails without minidynamo too, mend its arguments. Otherwise move it out of "
        "the compiled function."
    )
    ARRAY_OP = (
        "If the call fails without minidynamo too, mend its arguments. Otherwise use one of the "
        "NumPy functions that are recorded, or move it out of the compiled function."
    )
    OVERLAP = "Pass the whole array and slice it inside the compiled function, or pass a copy."
    ERROR_AFTER_WRITE = "Write to the input after the last op that can fail, or write to a copy."
    SHARED_STATE = (
        "Take from the container, or flip the flag, outside the function that writes to a tensor."
    )
    CUSTOM_OP = "Call the custom op before any write, and outside `try` and `with` blocks."
    FINALIZER = "Let go of the object outside the compiled function."
    UNKNOWN_CALL = (
        "Move the call out of the compiled function, skip it when minidynamo.is_compiling(), or "
        "use minidynamo.allow_in_graph if it only computes on tensors."
    )
    LIBRARY_CALL = "Make the call outside the compiled function, and pass in what it gives."
    LOGGER_ON = "Raise the logger's level, or log after the compiled function has returned."
    CACHE_MISS = "Call it with these arguments beforehand. Later calls will find the result."
    PYTHON = "Move this line out of the compiled function, or say it in plainer Python."
    OUTSIDE_ITERATOR = "Pass a list or a tuple instead of an iterator."
    CHANGING_VALUE = "Use the value only in arithmetic, or make it a tensor."
    OUTLIVES = "Use it up within the compiled function, or return a list in place of an iterator."
    AUTOGRAD = (
        "None is needed: the backward pass is compiled all the same, with the forward graph. For "
        "fullgraph=True, make the call outside the compiled function."
    )
    CHECKPOINT = "Give checkpoint() a function that has no graph break and no side effect."
    BACKWARD = "Give the hook or the backward no graph break and no side effect."
    CONTROL_FLOW = "Give it functions with no graph break, no side effect and results of one kind."
    INLINING = "Set config.inlining back to True."
    LIMIT = "Compile a smaller piece, such as the body of the loop, or raise the limit in config."
    NO_GAIN = 'None is needed: it runs as fast as it did. backend="numpy" captures it all the same.'

    # These two are nothing for the user to mend, and are not reported.
    RAISES = "None: the exception is raised, as it is without minidynamo."
    SEQUEL = "None: an earlier break made an object real, and only CPython can advance or drop it."


class Unsupported(BaseException):
    """Raised where the tracer cannot go on. Tracing then starts again, and stops short of it.

    It is not an `Exception`, so that code which handles the errors of real calls lets it pass.
    """

    def __init__(
        self, kind: Break, reason: str, step: int | None = None, is_users_exception: bool = False
    ) -> None:
        super().__init__(reason)
        self.kind, self.reason = kind, re.sub(r"\ba (?=[aeioAEIO][a-z])", "an ", reason)
        self.is_users_exception = is_users_exception or kind is Break.RAISES
        """Whether the instruction would raise in eager too, which `fullgraph` lets it do."""
        self.step = step
        """How many instructions of the root frame come before the break. None means: up to now."""
        self.stack: tuple[Location, ...] = ()
        self.frames: list[Any] = []
        self.calls: dict[Any, list[Any]] = {}
        """For each of those frames that was making a call, the callee and its arguments."""

    def locate(self, trace: Any) -> None:
        if not self.stack:
            self.stack, self.frames = trace.user_stack(), list(trace.frames)


REWORDINGS: Table[str, Callable[[Unsupported], tuple[Break, str]]] = Table("rewordings")
"""Under "libraries", what gives the kind and the reason for a break inside a library."""


class LeaveUncompiled(BaseException):
    """Raised where no graph break would help."""

    instead: Any = None
    """What the cache entry runs, if it is not the frame with the hook on."""

    def __init__(self, reason: str, is_users_exception: bool = False) -> None:
        super().__init__(reason)
        self.is_users_exception = is_users_exception


class Restart(BaseException):
    """Raised after filling a cache of torch's, which makes the guards so far out of date."""


def unsupported(reason: str) -> Unsupported:
    """The break for ordinary Python that the tracer has no exact model of."""
    return Unsupported(Break.PYTHON, f"{reason} is not traced")
