"""Asking about objects, classes and the exception in hand: `id`, `vars`, abstract classes."""

import _abc
import abc
import sys
import types
from typing import Any

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply, Known
from minidynamo.tracer import (
    attributes,
    data,
    exceptions,
    mappings,
    objects,
    reading,
)
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.models.builtins import claimed_type, is_subclass
from minidynamo.tracer.registry import methods, model, polyfill, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NONE,
    Constant,
    Identity,
    Object,
    Variable,
    new_tuple,
)


@model(id)
def identity(trace: Trace, value: Variable, /) -> Variable:
    value = reading.read(trace, value)
    if isinstance(value, Object):
        return Identity(mappings.by_identity(trace, value))
    constant = data.to_python(trace, value)
    return Identity((type(constant), constant))


@model(vars)
def vars_(trace: Trace, owner: Variable, /) -> Variable:
    found = attributes.find_attribute(trace, owner, "__dict__")
    if found is None:
        raise Unsupported(Break.RAISES, "vars() needs an object with a __dict__")
    return found


@model(globals)
def globals_(trace: Trace, /) -> Variable:
    return trace.frames[-1].namespace()


@model(*methods(type, "mro"))
def mro(trace: Trace, cls: type, /) -> Any:
    objects.mro_of(trace, cls)
    return data.run(trace, type.mro, cls)


@model(abc.ABCMeta.__subclasscheck__)
def abstract_subclass_check(trace: Trace, cls: type, subclass: type, /) -> bool:
    answer: bool = data.run(trace, _abc._abc_subclasscheck, cls, subclass)
    if not answer:  # It may yet be registered.
        trace.guard(is_exactly(Apply(_abc._abc_subclasscheck, Known(cls), Known(subclass)), False))
    return answer


@model(abc.ABCMeta.__instancecheck__)
def abstract_instance_check(trace: Trace, cls: type, value: Variable, /) -> bool:
    kinds = dict.fromkeys([claimed_type(trace, value), reading.type_of(trace, value)])
    return any(is_subclass(trace, Constant(kind), Constant(cls)) for kind in kinds)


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


pure(types.GenericAlias, *methods((list, tuple, dict, set, frozenset), "__class_getitem__"))
pure(hash, *methods(type, "__or__ __ror__"))


@model(callable)
def is_callable(trace: Trace, value: Variable, /) -> bool:
    return bool(objects.class_attribute(trace, reading.type_of(trace, value), "__call__"))
