"""What polyfills can ask of the tracer. Each has a model, and so is never called."""

from typing import Any, NoReturn

from minidynamo.tracer import data
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Variable


class Absent:
    """The default of an argument that was not given, where None would be a value."""


def give_up(what: str) -> NoReturn:
    """Break the graph, so that the real function runs instead."""
    raise AssertionError("only traced")


def fold(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the real builtin, on arguments that must be constants."""
    raise AssertionError("only traced")


def underlying(view: Any) -> Any:
    """The mapping behind a dict's view, or a read-only proxy."""
    raise AssertionError("only traced")


@model(give_up)
def trace_give_up(trace: Trace, what: str, /) -> None:
    raise unsupported(what)


@model(fold)
def trace_fold(
    trace: Trace, function: Constant, /, *args: Variable, **kwargs: Variable
) -> Variable:
    return data.fold(trace, function.real, list(args), kwargs)
