"""The builtin functions, and those of the module `operator` that instructions call."""

import operator
import types
from typing import Any

from minidynamo.cpython.instructions import free_slot
from minidynamo.tracer import (
    attributes,
    calls,
    data,
    iteration,
    objects,
    operators,
    reading,
    sequences,
)
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.registry import methods, model, model_of_each
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Tuple, Variable, new_object


@model_of_each(operator.neg, operator.pos, operator.invert, operator.abs, abs)
def unary(function: Any, trace: Trace, operand: Variable, /) -> Variable:
    return operators.unary(trace, function.__name__, operand)


model(operator.getitem)(operators.get_item)
model(iter)(iteration.get_iterator)


@model(bool, operator.truth)
def truth(trace: Trace, value: Variable = NONE, /) -> bool:
    return operators.truth(trace, value)


@model(operator.not_)
def not_(trace: Trace, value: Variable, /) -> bool:
    return not operators.truth(trace, value)


@model(len)
def length(trace: Trace, value: Variable, /) -> Variable:
    result = reading.read(trace, calls.call_special(trace, value, "__len__"))
    if result.cls is not int or (isinstance(result, Constant) and result.real < 0):
        raise unsupported("a __len__ that does not return a length")
    return result


# Types


model(type)(reading.type_of)


def any_class(trace: Trace, classes: Variable, check: str, subject: Variable) -> bool:
    classes = reading.read(trace, classes)
    if classes.cls is types.UnionType:
        classes = data.from_python(classes.real.__args__)
    if isinstance(classes, Tuple):
        options = sequences.items_of(trace, classes)
        return any(any_class(trace, option, check, subject) for option in options)
    if check == "__instancecheck__" and isinstance(classes, Constant):
        if reading.type_of(trace, subject) is classes.real:
            return True
    return operators.truth(trace, calls.call_special(trace, classes, check, subject))


@model(isinstance)
def is_instance(trace: Trace, value: Variable, classes: Variable, /) -> bool:
    return any_class(trace, classes, "__instancecheck__", value)


def claimed_type(trace: Trace, value: Variable) -> type:
    """`isinstance` also believes `value.__class__`, which a proxy overrides."""
    cls = reading.type_of(trace, value)
    if objects.class_constant(trace, cls, "__class__") is not object.__dict__["__class__"]:
        claimed = reading.read(trace, attributes.get_attribute(trace, value, "__class__"))
        if not (isinstance(claimed, Constant) and isinstance(claimed.real, type)):
            raise unsupported(f"isinstance() of a {cls.__name__} whose __class__ is not a class")
        cls = claimed.real
    return cls


@model(*methods(type, "__instancecheck__"))
def instance_check(trace: Trace, cls: type, value: Variable, /) -> bool:
    actual = reading.type_of(trace, value)
    if objects.is_subclass(trace, actual, cls):
        return True
    claimed = claimed_type(trace, value)
    return claimed is not actual and objects.is_subclass(trace, claimed, cls)


@model(super)
def super_(trace: Trace, cls: Variable | None = None, owner: Variable | None = None, /) -> Variable:
    if cls is None:
        cls, owner = implicit_super_arguments(trace)
    if cls is None or owner is None:
        raise unsupported("super() without a class and an instance")
    after, subject = data.to_python(trace, cls), reading.read(trace, owner)
    is_class = isinstance(subject, Constant) and isinstance(subject.real, type)
    if after not in (*subject.cls.__mro__, *(subject.real.__mro__ if is_class else ())):
        raise unsupported("super() with an object that is not of that class")
    return new_object(super, __thisclass__=cls, __self__=owner)


def implicit_super_arguments(trace: Trace) -> tuple[Variable | None, Variable | None]:
    frame = trace.frames[-1]
    code = frame.program.code

    def contents(slot: Variable | None) -> Variable | None:
        return slot and objects.field(trace, reading.read(trace, slot), "cell_contents")

    first = frame.slots.get(code.co_varnames[0]) if code.co_argcount else None
    is_cell = first and code.co_varnames[0] in code.co_cellvars
    return contents(frame.slots.get(free_slot("__class__"))), contents(first) if is_cell else first


# Attributes


@model(getattr)
def get_attribute(
    trace: Trace, owner: Variable, name: str, default: Variable | None = None, /
) -> Variable:
    if default is None:
        return attributes.get_attribute(trace, owner, name)
    return attributes.find_attribute(trace, owner, name) or default


@model(hasattr)
def has_attribute(trace: Trace, owner: Variable, name: str, /) -> bool:
    return attributes.find_attribute(trace, owner, name) is not None
