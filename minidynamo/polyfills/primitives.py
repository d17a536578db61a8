"""What polyfills can ask of the tracer. Each is its own model: call it without the trace."""

from collections.abc import Callable
from typing import Any

from minidynamo.tracer import data, operators
from minidynamo.tracer.models import dicts, markers
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Variable


class Absent:
    """The default of an argument that was not given, where None would be a value."""


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    return model(function)(function)


@primitive
def fold(trace: Trace, function: Constant, /, *args: Variable, **kwargs: Variable) -> Variable:
    """Call the real builtin, on arguments that must be constants."""
    return data.fold(trace, function.real, list(args), kwargs)


give_up = markers.give_up
same = primitive(operators.equal)
underlying = primitive(dicts.underlying)
