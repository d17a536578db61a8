"""Instructions for `raise`, `try` and `with`."""

from minidynamo.tracer import attributes, calls, data, exceptions, objects, reading, sequences
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Object, Tuple, Variable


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
        exceptions.set_cause(trace, exception, NONE if is_none else instantiate(trace, each))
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


def special_method(frame: Frame, owner: Variable, name: str) -> Variable:
    cls = reading.type_of(frame.trace, owner)
    method = objects.class_attribute(frame.trace, cls, name)
    if method is None:
        raise Unsupported(Break.RAISES, f"a {cls.__name__} is not a context manager")
    return attributes.bind(frame.trace, method, owner, cls)


@opcode
def load_special(frame: Frame, name: str) -> None:
    """owner -- bound method"""
    frame.push(special_method(frame, frame.pop(), name))


@opcode
def before_with(frame: Frame, _: None) -> None:
    """manager -- its __exit__, what its __enter__ returns"""
    manager = frame.pop()
    enter, leave = (special_method(frame, manager, name) for name in ("__enter__", "__exit__"))
    frame.push(leave, calls.call(frame.trace, enter, []))


@opcode
def with_except_start(frame: Frame, depth: int) -> None:
    """__exit__, ..., exception -- the same, and what __exit__ returns"""
    exception = frame.peek(1)
    traceback = objects.field(frame.trace, exception, "__traceback__") or NONE
    args = [Constant(exception.cls), exception, traceback]
    frame.push(calls.call(frame.trace, frame.stack[-depth], args))
