"""Making an instance: `type.__call__`, and the `__new__` of each builtin base class."""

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


def check_base(base: Any, cls: type) -> None:
    """Let CPython say whether `base.__new__(cls)` is allowed. An abstract class is not."""
    try:
        if hasattr(cls, "__del__"):
            raise unsupported(f"making a {cls.__name__}, which has a __del__,")
        base.__new__(cls)
    except TypeError as error:
        raise Unsupported(Break.RAISES, str(error)) from None


def new_instance(base: type, made: Object) -> Object:
    check_base(base, made.cls)
    made.base = base
    return made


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


@model(list.__new__)
def new_list_(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
    return new_instance(list, new_list(cls=cls))


@model(dict.__new__)
def new_dict_(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
    return new_instance(dict, new_dict(cls=cls))


@model(tuple.__new__)
def new_tuple_(trace: Trace, cls: type, items: Variable | None = None, /) -> Variable:
    if items and cls is tuple and reading.type_of(trace, items) is tuple:
        return items
    return new_instance(tuple, new_tuple(iteration.all_items(trace, items) if items else (), cls))
