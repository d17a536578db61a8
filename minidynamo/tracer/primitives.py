"""What stand-ins can ask of the tracer. Each has a model, and so is never called."""

from typing import Any, NoReturn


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
