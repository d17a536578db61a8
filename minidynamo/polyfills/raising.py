"""`raise` and `except`: their instructions, and making and asking about exceptions."""

import builtins
import sys
from typing import Any

from minidynamo.tracer import calls, data, exceptions, objects, reading, sequences
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.models.classes import new_instance
from minidynamo.tracer.registry import methods, model, model_of_each, polyfill
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, TRUE, Constant, Object, Tuple, Variable, new_tuple

# These check or rearrange their arguments in C.
INTRICATE_EXCEPTIONS = (OSError, SyntaxError, UnicodeError, BaseExceptionGroup, MemoryError)
EXCEPTIONS = tuple(
    cls
    for cls in vars(builtins).values()
    if isinstance(cls, type)
    and issubclass(cls, BaseException)
    and not issubclass(cls, INTRICATE_EXCEPTIONS)
)


@opcode
def raise_varargs(frame: Frame, count: int) -> None:
    """perhaps an exception, perhaps its cause --"""
    trace = frame.trace
    if count == 0:
        current = reading.read(trace, exceptions.being_handled(trace))
        if not isinstance(current, Object):
            raise Unsupported(Break.RAISES, "there is no exception to raise again")
        raise exceptions.Raised(current)
    raised, *cause = frame.pop_many(count)
    exception = instantiate(trace, raised)
    for each in cause:
        is_none = reading.is_none(trace, each)
        set_cause(trace, exception, NONE if is_none else instantiate(trace, each))
    raise exceptions.throw(trace, exception)


def instantiate(trace: Trace, value: Variable) -> Object:
    """What `raise value` raises."""
    value = reading.read(trace, value)
    if isinstance(value, Constant) and issubclass(value.cls, type):
        value = reading.read(trace, calls.call(trace, value, []))
    if not isinstance(value, Object) or not issubclass(value.cls, BaseException):
        raise unsupported("raising what is not an exception")
    return value


@opcode
def reraise(frame: Frame, _: None) -> None:
    """exception --"""
    raise exceptions.Raised(reading.read(frame.trace, frame.pop()))


@opcode
def push_exc_info(frame: Frame, _: None) -> None:
    """exception -- the exception handled until now, exception"""
    exception = frame.pop()
    frame.push(frame.trace.handled[-1], exception)
    frame.trace.handled[-1] = exception


@opcode
def pop_except(frame: Frame, _: None) -> None:
    """the exception handled before --"""
    frame.trace.handled[-1] = frame.pop()


@opcode
def check_exc_match(frame: Frame, _: None) -> None:
    """exception, pattern -- exception, bool"""
    trace, pattern = frame.trace, reading.read(frame.trace, frame.pop())
    options = sequences.items_of(trace, pattern) if isinstance(pattern, Tuple) else [pattern]
    classes = [data.to_python(trace, option) for option in options]
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise unsupported("catching what is not an exception class")
    cls = reading.type_of(trace, frame.stack[-1])
    frame.push(Constant(any(objects.is_subclass(trace, cls, base) for base in classes)))


@opcode
def with_except_start(frame: Frame, depth: int) -> None:
    """__exit__, ..., exception -- the same, and what __exit__ returns"""
    exception = frame.peek(1)
    traceback = objects.field(frame.trace, exception, "__traceback__") or NONE
    args = [Constant(exception.cls), exception, traceback]
    frame.push(calls.call(frame.trace, frame.stack[-depth], args))


@model_of_each(*methods(EXCEPTIONS, "__new__"))
def new_exception(
    new: Any, trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable
) -> Variable:
    if issubclass(cls, INTRICATE_EXCEPTIONS):
        raise unsupported(f"making a {cls.__name__}")
    return new_instance(new.__self__, exceptions.new_exception(cls, new.__self__, new_tuple(args)))


@model_of_each(*methods(EXCEPTIONS, "__init__"))
def initialise(initialiser: Any, trace: Trace, exception: Object, /, *args: Variable) -> None:
    if exception.source:
        raise unsupported("initialising an exception again")
    exceptions.initialise(exception, initialiser, new_tuple(args))


def set_cause(trace: Trace, exception: Object, cause: Variable) -> None:
    objects.set_field(trace, exception, "__cause__", cause)
    objects.set_field(trace, exception, "__suppress_context__", TRUE)


model(sys.exception)(exceptions.being_handled)


@model(sys.exc_info)
def exc_info(trace: Trace, /) -> Variable:
    exception = reading.read(trace, exceptions.being_handled(trace))
    if not isinstance(exception, Object):
        return new_tuple([NONE] * 3)
    traceback = objects.field(trace, exception, "__traceback__") or NONE
    return new_tuple([Constant(exception.cls), exception, traceback])


@polyfill(BaseException.with_traceback)
def with_traceback(self: BaseException, traceback: Any, /) -> BaseException:
    self.__traceback__ = traceback
    return self
