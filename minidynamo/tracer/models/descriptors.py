"""The parts of attribute lookup that CPython writes in C: for classes, modules and `super`, and
the builtin descriptors."""

import collections
import contextvars
import functools
import sys
import threading
import types
from typing import Any

from minidynamo.guards.sources import Field, Known, lookup
from minidynamo.tensors import torch_private
from minidynamo.tracer import attributes, calls, data, exceptions, mappings, objects, reading
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.models import tensors
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NONE,
    Constant,
    Deque,
    Lazy,
    Number,
    Object,
    Sequence,
    Variable,
    new_dict,
    new_object,
)

# Each of these has a `__getattribute__` of its own that does just what `object`'s does.
ORDINARY: tuple[type, ...] = (
    *(object, int, float, complex, str, bytes, range, slice, tuple, list, dict, set, frozenset),
    *(property, BaseException, functools.partial, collections.defaultdict, collections.deque),
    *(types.SimpleNamespace, types.MappingProxyType, types.GeneratorType, types.CellType),
    *(types.CodeType, types.BuiltinFunctionType, types.MethodWrapperType, types.TracebackType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType),
    *(types.GetSetDescriptorType, threading.local, contextvars.ContextVar),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
# The computed fields of these classes depend on nothing but the object.
READABLE = (
    *(types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType),
    *(types.CellType, BaseException, property, functools.partial),
)
FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


@model(*methods(ORDINARY, "__getattribute__"))
def get_ordinary(trace: Trace, owner: Variable, name: str, /) -> Variable:
    return attributes.generic_get(trace, reading.read(trace, owner), name)


@model(*methods(ORDINARY, "__setattr__ __delattr__"), *methods(types.ModuleType, "__setattr__"))
def set_ordinary(trace: Trace, owner: Object, name: str, value: Variable | None = None, /) -> None:
    attributes.generic_set(trace, owner, name, value)


@model(*methods(type, "__getattribute__"))
def get_from_class(trace: Trace, owner: Constant, name: str, /) -> Variable:
    """As for an instance, but the class's own attributes come from its MRO, and are bound."""
    cls = owner.real
    from_metaclass = objects.class_attribute(trace, owner.cls, name)
    if from_metaclass and attributes.is_data_descriptor(trace, from_metaclass):
        return attributes.bind(trace, from_metaclass, owner, owner.cls)
    if own := objects.class_attribute(trace, cls, name):
        return attributes.bind(trace, own, None, cls)
    if from_metaclass:
        return attributes.bind(trace, from_metaclass, owner, owner.cls)
    message = f"type object '{attributes.name_in_errors(cls)}' has no attribute '{name}'"
    raise attributes.attribute_error(trace, message, owner, name)


@model(*methods(types.ModuleType, "__getattribute__"))
def get_from_module(trace: Trace, module: Object, name: str, /) -> Variable:
    if module.real is sys.modules["minidynamo"]:
        getattr(module.real, name, None)  # Loads a name such as `guard`, which cannot be traced.
    with exceptions.suppress(AttributeError):
        return attributes.generic_get(trace, module, name)
    own = objects.instance_dict(trace, module)
    assert own
    if fallback := mappings.lookup(trace, own, Constant("__getattr__")):
        return calls.call(trace, fallback, [Constant(name)])
    title = data.to_python(trace, mappings.lookup(trace, own, Constant("__name__")) or NONE)
    message = f"module '{title}' has no attribute '{name}'"
    raise attributes.attribute_error(trace, message, module, name)


@model(*methods(super, "__getattribute__"))
def get_from_super(trace: Trace, proxy: Object, name: str, /) -> Variable:
    after = data.to_python(trace, objects.field(trace, proxy, "__thisclass__") or NONE)
    owner = reading.read(trace, objects.field(trace, proxy, "__self__") or NONE)
    is_class = isinstance(owner, Constant) and after in getattr(owner.real, "__mro__", ())
    cls = owner.real if is_class else owner.cls
    classes = objects.mro_of(trace, cls)
    if after not in classes or name == "__class__":
        raise unsupported("this use of super()")
    found = objects.search(trace, classes[classes.index(after) + 1 :], name)
    if found is None:
        return attributes.generic_get(trace, proxy, name)
    return attributes.bind(trace, found, None if is_class else owner, cls)


# Descriptors. Each is given None for the instance when it is reached through the class.


@model(*methods(staticmethod, "__get__"))
def get_static(trace: Trace, wrapper: Object, instance: Variable, cls: Variable = NONE, /) -> Any:
    return objects.field(trace, wrapper, "__func__")


def accessor(trace: Trace, descriptor: Object, name: str) -> Variable:
    function = objects.field(trace, descriptor, name)
    if function is None or reading.is_none(trace, function):
        raise unsupported(f"a property without {name}")
    return function


@model(*methods(property, "__get__"))
def get_property(
    trace: Trace, descriptor: Object, instance: Variable, cls: Variable = NONE, /
) -> Variable:
    if reading.is_none(trace, instance):
        return descriptor
    return calls.call(trace, accessor(trace, descriptor, "fget"), [instance])


@model(*methods(FIELDS, "__get__"))
def get_through_field(
    trace: Trace, getter: Constant, instance: Variable, cls: Variable = NONE, /
) -> Any:
    descriptor, owner = getter.real, reading.read(trace, instance)
    name = descriptor.__name__
    if owner is NONE and name != "__class__":
        return getter
    if name == "__class__":
        return owner.cls
    if isinstance(owner, Constant) and isinstance(owner.real, type):
        return field_of_class(trace, owner.real, descriptor)
    if name == "__dict__" and (own := objects.instance_dict(trace, owner)):
        return own
    if isinstance(owner, Constant | Number):
        return data.run(trace, descriptor.__get__, data.to_python(trace, owner))
    if isinstance(owner, Deque):
        return owner.items.maxlen
    if descriptor.__objclass__ is torch_private.TensorBase:
        return tensors.get_property(trace, owner, name)
    is_stored = isinstance(descriptor, types.MemberDescriptorType) or name in owner.fields
    if not (is_stored or descriptor.__objclass__ in READABLE) or not is_own(owner, descriptor):
        raise unsupported(f"reading {owner.cls.__name__}.{name}, which is computed in C,")
    if found := objects.field(trace, owner, name):
        return found
    if not objects.is_immutable(descriptor.__objclass__) and hasattr(owner.cls, "__slots__"):
        raise attributes.no_attribute(trace, owner, name)
    return default_field(trace, owner, name)


def is_own(owner: Variable, descriptor: Any) -> bool:
    """Guards find a field by its name, so no subclass may hide it."""
    return isinstance(owner, Object) and lookup(owner.cls, descriptor.__name__) is descriptor


def field_of_class(trace: Trace, cls: type, descriptor: Any) -> Any:
    name = descriptor.__name__
    if name == "__dict__":
        return new_object(types.MappingProxyType, **{".mapping": objects.class_dict(trace, cls)})
    if name in ("__annotations__", "__abstractmethods__") and name not in vars(cls):
        raise unsupported(f"reading {name} of a class that has none")
    if objects.is_immutable(cls) or name == "__flags__":
        return descriptor.__get__(cls)
    return Lazy(descriptor.__get__(cls), Field(Known(cls), name))


def default_field(trace: Trace, owner: Object, name: str) -> Any:
    """A field of a new object that CPython would have filled in."""
    if owner.source is None and owner.cls is types.FunctionType:
        code = data.to_python(trace, owner.fields["__code__"] or NONE)
        if name in ("__globals__", "__builtins__"):
            return calls.part_of(trace, owner.fields[".globals of"] or NONE, name)
        if name == "__module__":
            namespace = reading.read(trace, default_field(trace, owner, "__globals__"))
            return mappings.lookup(trace, namespace, Constant("__name__"))
        if name == "__annotations__" and "__annotate__" not in owner.fields:
            return owner.fields.setdefault(name, new_dict())
        if name != "__annotations__":
            cells = tuple(types.CellType() for _ in code.co_freevars)
            return getattr(types.FunctionType(code, {}, closure=cells), name)
    if owner.source is None and issubclass(owner.cls, StopIteration) and name == "value":
        args = owner.fields.get(".initial args")
        return args.items[0] if isinstance(args, Sequence) and args.items else None
    if owner.source is None and name == "default_factory":
        return None
    raise unsupported(f"reading {name} of this {owner.cls.__name__}")
