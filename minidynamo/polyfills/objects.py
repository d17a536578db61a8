"""Asking about objects and classes, and the rarer ways to their attributes."""

import _abc
import abc
import collections
import types
from typing import Any

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply, Known
from minidynamo.polyfills.raising import set_cause
from minidynamo.tensors import torch_private
from minidynamo.tracer import (
    attributes,
    calls,
    data,
    mappings,
    objects,
    operators,
    reading,
    sequences,
    values,
)
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.models.builtins import any_class, claimed_type
from minidynamo.tracer.models.classes import register_new
from minidynamo.tracer.models.descriptors import FIELDS, accessor, is_own
from minidynamo.tracer.models.tensors import traceable
from minidynamo.tracer.registry import methods, model, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NONE,
    NOT_IMPLEMENTED,
    Constant,
    Lazy,
    Object,
    Tensor,
    Variable,
    new_list,
    new_object,
)


@model(id)
def identity(trace: Trace, value: Variable, /) -> Variable:
    value = reading.read(trace, value)
    if isinstance(value, Object):
        return values.Identity(mappings.by_identity(trace, value))
    constant = data.to_python(trace, value)
    return values.Identity((type(constant), constant))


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


@model(*methods(type, "__subclasses__"))
def subclasses(trace: Trace, cls: type, /) -> Variable:
    found = Lazy(type.__subclasses__(cls), Apply(type.__subclasses__, Known(cls)))
    return new_list(sequences.items_of(trace, reading.read(trace, found)))


@model(issubclass)
def is_subclass(trace: Trace, cls: Variable, classes: Variable, /) -> bool:
    return any_class(trace, classes, "__subclasscheck__", cls)


@model(*methods(type, "__subclasscheck__"))
def subclass_check(trace: Trace, cls: type, subclass: type, /) -> bool:
    return objects.is_subclass(trace, subclass, cls)


@model(setattr)
def set_attribute(trace: Trace, owner: Variable, name: str, value: Variable, /) -> None:
    attributes.set_attribute(trace, owner, name, value)


@model(delattr)
def delete_attribute(trace: Trace, owner: Variable, name: str, /) -> None:
    attributes.set_attribute(trace, owner, name, None)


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


pure(types.GenericAlias, *methods((list, tuple, dict, set, frozenset), "__class_getitem__"))
pure(hash, *methods(type, "__or__ __ror__"))


@model(callable)
def is_callable(trace: Trace, value: Variable, /) -> bool:
    return bool(objects.class_attribute(trace, reading.type_of(trace, value), "__call__"))


# Comparing plain objects


@model(*methods(object, "__eq__"))
def object_equal(trace: Trace, left: Variable, right: Variable, /) -> Any:
    return True if reading.is_same(trace, left, right) else NOT_IMPLEMENTED


@model(*methods(object, "__ne__"))
def object_not_equal(trace: Trace, left: Variable, right: Variable, /) -> Any:
    equal = calls.call_special(trace, left, "__eq__", right)
    if reading.is_same(trace, equal, NOT_IMPLEMENTED):
        return NOT_IMPLEMENTED
    return not operators.truth(trace, equal)


@model(*methods(object, "__lt__ __le__ __gt__ __ge__"))
def object_order(trace: Trace, left: Variable, right: Variable, /) -> Variable:
    return NOT_IMPLEMENTED


# Writes to classes and to fields in C, and more descriptors

PYBIND_METHOD = type(vars(torch_private.InferenceMode)["__enter__"])


@model(*methods(type, "__setattr__"))
def set_on_class(trace: Trace, owner: Constant, name: str, value: Variable, /) -> None:
    if objects.is_immutable(owner.real) or name.startswith("__"):
        raise unsupported(f"setting {owner.real.__name__}.{name}")
    if not attributes.set_through_descriptor(trace, owner, name, value):
        mappings.store(trace, objects.class_dict(trace, owner.real), Constant(name), value)
        trace.written_class_attributes.add(name)


@model(*methods(types.MethodType, "__getattribute__"))
def get_from_method(trace: Trace, method: Object, name: str, /) -> Variable:
    if objects.class_attribute(trace, types.MethodType, name):
        return attributes.generic_get(trace, method, name)
    return attributes.get_attribute(trace, objects.field(trace, method, "__func__") or NONE, name)


@model(*methods(tuple(attributes.BOUND_TYPE), "__get__"))
def get_function(
    trace: Trace, function: Variable, instance: Variable, cls: Variable = NONE, /
) -> Variable:
    if reading.is_none(trace, instance):
        return function
    bound = attributes.BOUND_TYPE.get(reading.type_of(trace, function), types.MethodType)
    return new_object(bound, __func__=function, __self__=instance)


@model(*methods(classmethod, "__get__"))
def get_class_method(
    trace: Trace, wrapper: Object, instance: Variable, cls: Variable, /
) -> Variable:
    function = objects.field(trace, wrapper, "__func__") or NONE
    if reading.type_of(trace, function) not in (types.FunctionType, type):
        raise unsupported("a classmethod around another descriptor")
    return new_object(types.MethodType, __func__=function, __self__=cls)


register_new(property, Object)


@model(property.__init__)
def initialise_property(trace: Trace, made: Object, getter: Variable, /) -> None:
    """Enough to ask what it is, as torch's `lazy_property` does. Using it breaks the graph."""
    if made.source:
        raise unsupported("initialising a property again")
    arguments = values.new_tuple([getter])
    made.fields |= {".initialiser": Constant(property.__init__), ".initial args": arguments}
    if made.cls is not property:
        documentation = attributes.get_attribute(trace, getter, "__doc__")
        attributes.generic_set(trace, made, "__doc__", documentation)


@model(*methods(property, "__set__ __delete__"))
def set_property(trace: Trace, descriptor: Object, instance: Variable, /, *value: Variable) -> None:
    calls.call(trace, accessor(trace, descriptor, "fset" if value else "fdel"), [instance, *value])


@model(*methods(PYBIND_METHOD, "__get__"))
def get_pybind(trace: Trace, wrapper: Object, instance: Variable, cls: Variable = NONE, /) -> Any:
    return get_function(trace, objects.field(trace, wrapper, "__func__") or NONE, instance)


@model(*methods(types.ClassMethodDescriptorType, "__get__"))
def get_builtin_class_method(
    trace: Trace, method: Variable, instance: Variable, cls: Variable, /
) -> Variable:
    return new_object(types.BuiltinMethodType, __func__=method, __self__=cls)


@model(*methods(FIELDS, "__set__ __delete__"))
def set_through_field(
    trace: Trace, setter: Constant, owner: Object, value: Variable | None = None, /
) -> None:
    descriptor = setter.real
    name, base = descriptor.__name__, descriptor.__objclass__
    if base is torch_private.TensorBase:
        return set_tensor_property(trace, owner, name, value)
    is_slot = isinstance(descriptor, types.MemberDescriptorType) and "__slots__" in vars(base)
    if is_slot and is_own(owner, descriptor) and (value or objects.field(trace, owner, name)):
        return objects.set_field(trace, owner, name, value)
    if value is None or not accepts(owner, name, reading.type_of(trace, value)):
        raise unsupported(f"changing {name} of a {owner.cls.__name__} in this way")
    if name == "__cause__":
        return set_cause(trace, owner, value)
    return objects.set_field(trace, owner, name, value)


def accepts(owner: Object, name: str, cls: type) -> bool:
    """Whether a setter written in C would store a value of this class as it is."""
    wanted: dict[str, Any] = {}
    if owner.cls is types.CellType:
        wanted = {"cell_contents": object}
    elif issubclass(owner.cls, BaseException):
        wanted = dict.fromkeys(("__cause__", "__context__"), BaseException | None)
        wanted |= {"__traceback__": types.TracebackType | None, "__suppress_context__": bool}
        wanted |= {"args": tuple}
    elif owner.cls is types.FunctionType and owner.source is None:
        wanted = {"__name__": str, "__qualname__": str, "__doc__": object, "__module__": object}
        wanted |= {"__annotations__": dict, "__type_params__": tuple}
        wanted |= {"__annotate__": types.FunctionType | None}
    elif issubclass(owner.cls, collections.defaultdict):
        wanted = {"default_factory": object}
    return name in wanted and issubclass(cls, wanted[name])


def set_tensor_property(trace: Trace, owner: Object, name: str, value: Variable | None) -> None:
    tensor = traceable(owner)
    if name == "data" and value and isinstance(new := reading.read(trace, value), Tensor):
        if (new.storage, new.fake.metadata.key) == (tensor.storage, tensor.fake.metadata.key):
            return  # `p.data -= step` stores what it has just updated in place.
    if name != "grad" or not tensor.source or not value or not reading.is_none(trace, value):
        raise Unsupported(Break.TENSOR_DATA, f"setting Tensor.{name} needs the real tensor")
    objects.set_field(trace, tensor, name, NONE)
