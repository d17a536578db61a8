"""The kinds of value that plug-ins add, such as another library's arrays.

Without a kind, such a value is an `Object` like any other, and what it does in C breaks the graph.
"""

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minidynamo import plugins
from minidynamo.guards.checks import Check
from minidynamo.guards.sources import Source
from minidynamo.tensors.numbers import is_unbacked
from minidynamo.tracer.breaks import Unsupported
from minidynamo.tracer.torch_callables import C_METHODS
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Computed, Variable

DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType)


@dataclass(frozen=True)
class Kind:
    read: Callable[[Trace, Any, Source], Variable | None] | None = None
    """Makes the variable for a real value, with its guards. None leaves that to the core."""
    check: Callable[[Any, Source], Check] | None = None
    """If the values are constants: what guards one."""
    has_fixed_attributes: bool = False
    """Whether those of a constant can be read without guards, though its class is Python's."""
    unknown_call: Callable[[Any], Unsupported] | None = None
    """The break for a call of one, or of a method in C, that has no model."""


KINDS: plugins.Table[type, Kind] = plugins.Table("kinds")
"""By class; subclasses count. A plug-in provides a package's, or is named for a function in C."""

NO_KIND = Kind()

SETS: plugins.Table[str, Callable[..., Any]] = plugins.Table("sets")
"""What gives the "items" and the "keys" of a `Set`, "makes" one of constants and "rebuilds" one.
Without them a set can only be passed along."""

CONTEXT_VARIABLES: plugins.Table[Any, Callable[..., Any]] = plugins.Table("context variables")
"""For a `ContextVar`, what does its `set` and `reset`: `(method, trace, value or token)`."""

SCALARS: plugins.Table[str, Callable[..., Any]] = plugins.Table("scalars")
"""For numbers that a graph reads from tensors: "item" and "factors" read them, "operands" hands one
to an op. What "folds" a function of them, or decides "branches", returns None if it cannot."""


def kind_of(real: Any) -> Kind:
    """Meeting anything of a package, even a function, loads the plug-in for that package."""
    if type(real) in C_METHODS:
        origins: Any = [real.__objclass__]
    else:
        origins = [real] if issubclass(type(real), DEFINITIONS) else type(real).__mro__
    for origin in origins:
        plugins.load(f"kinds: {str(getattr(origin, '__module__', '')).partition('.')[0]}")
    if type(real) in (*C_METHODS, types.BuiltinFunctionType):
        plugins.load(f"kinds: {real.__name__}()")
    return kind_of_class(type(real))


def kind_of_class(cls: type) -> Kind:
    return next((KINDS[base] for base in cls.__mro__ if base in KINDS), NO_KIND)


class PluginFake:
    """A plug-in's value with everything but data, as in `meta["example_value"]` of its node."""

    dtype: Any
    shape: tuple[int, ...]
    is_scalar: bool


class PluginVariable(Computed):
    """A value in a graph that is not a tensor. Its plug-in's subclass says what it does."""

    def to_python(self, trace: Trace) -> Any:
        raise NotImplementedError

    def truth(self, trace: Trace) -> bool:
        raise NotImplementedError

    def get_attribute(self, trace: Trace, name: str) -> Variable:
        raise NotImplementedError

    def as_index(self, trace: Trace) -> Variable:
        return self

    def record(
        self, trace: Trace, function: Any, args: list[Variable], kwargs: dict[str, Variable]
    ) -> Variable:
        """A unary operator, a subscript, or `torch.tensor` and its like. It is `args[0]`."""
        raise NotImplementedError

    def binary(
        self, trace: Trace, name: str, left: Variable, right: Variable, in_place: bool
    ) -> Variable | None:
        """It is one of the two operands. None leaves them to their special methods."""
        raise NotImplementedError


def is_from_a_tensor(value: Variable) -> bool:
    return isinstance(value, PluginVariable) and is_unbacked(value.fake)
