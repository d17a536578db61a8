"""Binding arguments to a function: `functools.partial` and `types.MethodType`."""

import functools
import types
from typing import Any

from minidynamo._runtime import MISSING
from minidynamo.guards.sources import lookup
from minidynamo.tracer import (
    attributes,
    mappings,
    reading,
    sequences,
)
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import model, polyfill
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Variable,
    new_dict,
    new_object,
    new_tuple,
)


@model(functools.partial)
def new_partial(
    trace: Trace, function: Variable, /, *args: Variable, **keywords: Variable
) -> Variable:
    if not callable_type(reading.type_of(trace, function)):
        raise Unsupported(Break.RAISES, "partial() needs a callable")
    function = reading.read(trace, function)
    if function.cls is functools.partial:  # It takes over the arguments of another partial.
        function, inner_args, inner_keywords = (
            reading.read(trace, attributes.get_attribute(trace, function, name))
            for name in ("func", "args", "keywords")
        )
        args = (*sequences.items_of(trace, inner_args), *args)
        pairs = mappings.entries_of(trace, inner_keywords).items()
        keywords = {str(name): value for name, (_, value) in pairs} | keywords
    return new_object(
        functools.partial, func=function, args=new_tuple(args), keywords=new_dict(keywords)
    )


def callable_type(cls: type) -> bool:
    return lookup(cls, "__call__") is not MISSING


@model(types.MethodType)
def new_method(trace: Trace, function: Variable, owner: Variable, /) -> Variable:
    if not callable_type(reading.type_of(trace, function)) or reading.is_none(trace, owner):
        raise Unsupported(Break.RAISES, "a method needs a callable and an instance")
    return new_object(types.MethodType, __func__=function, __self__=owner)


@polyfill(functools.partial.__call__)
def call_partial(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return self.func(*self.args, *args, **{**self.keywords, **kwargs})
