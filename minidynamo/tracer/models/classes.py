"""Making an instance: `type.__call__`, and the `__new__` of each builtin base class."""

from collections.abc import Callable
from typing import Any

from minidynamo.tracer import attributes, calls, iteration, objects, reading
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Object, Variable, new_dict, new_list, new_tuple


@model(*methods(type, "__call__"))
def construct(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
    if objects.class_attribute(trace, cls, "__del__"):
        raise unsupported(f"making a {cls.__name__}, whose __del__ must run at the right time,")
    new = attributes.get_attribute(trace, Constant(cls), "__new__")
    instance = calls.call(trace, new, [Constant(cls), *args], kwargs)
    if objects.is_subclass(trace, reading.type_of(trace, instance), cls):
        if objects.class_constant(trace, cls, "__init__") is not object.__init__:
            result = calls.call_special(trace, instance, "__init__", *args, **kwargs)
            if not reading.is_none(trace, result):
                raise Unsupported(Break.RAISES, "__init__() returns something")
    return instance


def new_instance(base: Any, made: Object) -> Object:
    if hasattr(made.cls, "__del__"):
        raise unsupported(f"making a {made.cls.__name__}, which has a __del__,")
    iteration.natively(base.__new__, made.cls)  # CPython objects to an abstract class, say.
    made.base = base
    return made


def register_new(base: type, make: Callable[[type], Object]) -> None:
    """For a `__new__` that makes an empty instance, and leaves the arguments to `__init__`."""

    @model(base.__new__)
    def new(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
        return new_instance(base, make(cls))


register_new(list, lambda cls: new_list(cls=cls))
register_new(dict, lambda cls: new_dict(cls=cls))


@model(object.__new__)
def new_plain(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
    is_for_init = objects.inherits(trace, cls, "__new__", object) and (
        objects.class_constant(trace, cls, "__init__") is not object.__init__
    )
    if (args or kwargs) and not is_for_init:
        raise Unsupported(Break.RAISES, "object.__new__() takes no arguments")
    return new_instance(object, Object(cls))


@model(object.__init__)
def initialise_plain(trace: Trace, instance: Variable, /) -> None:
    pass


@model(tuple.__new__)
def new_tuple_(trace: Trace, cls: type, items: Variable | None = None, /) -> Variable:
    if items and cls is tuple and reading.type_of(trace, items) is tuple:
        return items
    return new_instance(tuple, new_tuple(iteration.all_items(trace, items) if items else (), cls))
