"""Guards of the user's own (Dynamo: `assume_constant_result`, and guard filters).

Both kinds call a Python function for real while tracing, instead of inlining it. So it may do what
the tracer cannot follow, such as asking the operating system or looking at a tensor's data.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from minidynamo.cpython.generated import identifier
from minidynamo.guards.checks import Equal, is_exactly
from minidynamo.guards.sources import Apply, Known, Source
from minidynamo.markers import is_compiling
from minidynamo.plugins import NAMES
from minidynamo.settings import name_of
from minidynamo.tracer import calls, data, objects, reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Lazy, Object, Tensor, Variable

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")


def guard(fn: Callable[..., Result], /, *args: Any) -> Result:
    """`fn(*args)`. Compiled code takes the result as a constant, and checks it on each call.

    `fn` must change nothing, and return a number, string, None, class or enum, or a tuple of them.
    """
    return fn(*args)


def depends_on(*getters: Callable[[], Any]) -> Callable[[Function], Function]:
    """Declare that a function's result depends only on its arguments and on what the getters give.

    It then runs while compiling, and not again for as long as those stay the same.
    """
    for getter in getters:
        if not callable(getter):
            raise TypeError(f"depends_on() takes functions, not {type(getter).__name__}")

    def decorate(fn: Function) -> Function:
        def dependency() -> Any:
            return getters[0]() if len(getters) == 1 else tuple(getter() for getter in getters)

        dependency.__name__ = identifier(f"dependency_of_{name_of(fn)}")  # As guards will call it.

        @functools.wraps(fn)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() and getters:
                guard(dependency)
            return _call_once(fn, *args, **kwargs)

        return cast(Function, wrapper)

    return decorate


NAMES.update(guard=guard, depends_on=depends_on)


def _call_once(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


@model(guard)
def _trace_guard(trace: Trace, fn: Variable, /, *args: Variable) -> Variable:
    state = trace.torch_state
    if trace.journal.writes or trace.graph.written_inputs or state.current() != state.at_entry:
        raise _refusal("a guard runs before the call, and could not see what the call has changed")
    function, given = _function_of(trace, fn)
    operands = [*given, *(_from_outside(trace, each) for each in args)]
    reals = [real for real, _ in operands]
    value = _evaluate(function, reals, {})
    name = name_of(function)
    if repr(_evaluate(function, reals, {})) != repr(value):
        raise _refusal(f"{name}() gives another result each time")
    call = Apply(function, *(source for _, source in operands))
    trace.guard(Equal(call, value) if type(value) is tuple else reading.constant_check(value, call))
    return data.from_python(value)


@model(_call_once)
def _trace_call_once(
    trace: Trace, fn: Variable, /, *args: Variable, **kwargs: Variable
) -> Variable:
    def pinned(value: Variable) -> Any:
        """Plain data is guarded by value, and other objects, such as `self`, by identity."""
        known = reading.read(trace, value)
        if type(known) is not Object or known.source is None:
            return data.to_python(trace, known)
        trace.guard(is_exactly(known.source, known.real))
        return known.real

    keywords = {name: pinned(each) for name, each in kwargs.items()}
    return data.from_python(_evaluate(pinned(fn), [*map(pinned, args)], keywords))


def _evaluate(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        value = function(*args, **kwargs)
    except Exception as error:  # At the break it runs again, and raises in the right place.
        raise Unsupported(Break.RAISES, f"{name_of(function)}() raises {error!r}") from None
    if not _is_constant(value):
        raise _refusal(f"{name_of(function)}() gives a {type(value).__name__}, not a constant")
    return value


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else reading.is_constant(value)


def _from_outside(trace: Trace, value: Variable) -> tuple[Any, Source]:
    """The real value of an argument, and where a guard finds it before the call."""
    if isinstance(value, Tensor) and value.source is None:
        raise _refusal("a guard runs before the call, and cannot see a tensor that it computes")
    if isinstance(value, Lazy | Object) and value.source is not None:
        return value.real, value.source
    real = data.to_python(trace, value)
    return real, Known(real)


def _function_of(trace: Trace, value: Variable) -> tuple[Any, list[tuple[Any, Source]]]:
    """What a guard has to call, and with which arguments first."""
    fn = reading.read(trace, value)
    if isinstance(fn, Constant):
        return fn.real, []
    assert isinstance(fn, Object)
    if fn.cls in calls.BOUND:
        function, owner = (objects.field(trace, fn, name) for name in ("__func__", "__self__"))
        assert function and owner
        return _function_of(trace, function)[0], [_from_outside(trace, owner)]
    if fn.source is None:
        return _made_real(trace, fn), []
    if fn.cls is not types.FunctionType:
        return operator.call, [(fn.real, fn.source)]
    trace.guard(is_exactly(fn.source, fn.real))
    return fn.real, []


_made: dict[tuple[int, int], types.FunctionType] = {}


def _made_real(trace: Trace, fn: Object) -> types.FunctionType:
    """A lambda that traced code made. Guards hold it weakly, so it is kept alive here."""
    parts = (fn.fields.get(name) for name in ("__closure__", "__defaults__", "__kwdefaults__"))
    if fn.cls is not types.FunctionType or any(parts):
        raise _refusal("the function of a guard uses locals of the call; pass them as arguments")
    code = data.to_python(trace, calls.part_of(trace, fn, "__code__"))
    maker: Any = fn.fields[".globals of"]
    namespace = maker.real.__globals__
    name = f"condition_at_line_{code.co_firstlineno}" if code.co_name == "<lambda>" else None
    return _made.setdefault((id(code), id(namespace)), types.FunctionType(code, namespace, name))


def _refusal(reason: str) -> Unsupported:
    return Unsupported(Break.PYTHON, reason)
