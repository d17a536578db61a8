"""Exceptions of the traced program.

An exception that is raised and caught within the trace costs nothing at run time. One that
outlives the trace would need a traceback, which only a real `raise` can give it. So the tracer
gives it a traceback that cannot be rebuilt, and the graph then breaks where it was raised.
"""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

from minidynamo.tracer import data, objects, reading
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import FALSE, NONE, Constant, Object, Variable, new_object


class Raised(BaseException):
    """Carries an exception of the traced program up through the tracer's own stack."""

    def __init__(self, exception: Object) -> None:
        self.exception = exception

    def matches(self, *classes: type) -> bool:
        return issubclass(self.exception.cls, classes)


@contextlib.contextmanager
def suppress(*classes: type) -> Iterator[None]:
    """`contextlib.suppress`, for exceptions of the traced program."""
    try:
        yield
    except Raised as raised:
        if not raised.matches(*classes):
            raise


def new_exception(cls: type, base: type, args: Variable) -> Object:
    made = new_object(cls, args=args, __cause__=NONE, __context__=NONE, __traceback__=NONE)
    made.fields["__suppress_context__"] = FALSE
    made.base = base
    return made


def initialise(exception: Object, initialiser: Any, args: Variable) -> None:
    """Each builtin `__init__` sets fields of its own, so it is called again on the real object."""
    exception.fields |= {"args": args, ".initialiser": Constant(initialiser), ".initial args": args}


def error(trace: Trace, cls: type, *args: Any) -> Raised:
    """Raise a builtin exception. Its arguments must be exactly those that CPython would give it."""
    made = new_exception(cls, cls, data.from_python(args))
    initialise(made, cls.__init__, data.from_python(args))  # type: ignore[misc]
    return throw(trace, made)


def being_handled(trace: Trace) -> Variable:
    """`sys.exception()`: the innermost exception being handled, or None."""
    for exception in reversed(trace.handled):
        if exception is trace.handled_at_entry:  # No need to know, and guard, whether it is None.
            return trace.innermost_at_entry
        if not reading.is_none(trace, exception):
            return exception
    return trace.handled_further_out


def throw(trace: Trace, exception: Object) -> Raised:
    context = being_handled(trace)
    if exception.source or exception.fields["__traceback__"] is not NONE:
        # Raised before: it keeps its context unless another exception is being handled.
        if not reading.is_none(trace, context) and not reading.is_same(trace, context, exception):
            raise unsupported("raising an exception again while handling another")
    else:
        exception.fields["__context__"] = context
    objects.set_field(trace, exception, "__traceback__", Object(types.TracebackType))
    return Raised(exception)


def leave_frame(trace: Trace, exception: Object) -> None:
    """Even a real exception that is only raised again gains a line of traceback in each caller."""
    traceback = exception.fields.get("__traceback__")
    if len(trace.frames) > 1 and (traceback is None or traceback.source):
        objects.set_field(trace, exception, "__traceback__", Object(types.TracebackType))
