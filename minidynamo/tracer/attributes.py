"""Attribute lookup and assignment, as CPython does them: MRO, descriptors, `__getattr__`.

An `nn.Module` needs nothing more: `self.weight` misses the instance dict, and its `__getattr__`
is inlined, which finds the parameter in `self._parameters`.
"""

import types
from typing import Any

from minidynamo.tracer import calls, data, exceptions, kinds, mappings, objects, reading, registry
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Iterator, Variable, new_object

BOUND_TYPE: dict[type, type] = {
    types.FunctionType: types.MethodType,
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}


def get_attribute(trace: Trace, owner: Variable, name: str) -> Variable:
    """`owner.name`"""
    owner = reading.read(trace, owner)
    if isinstance(owner, kinds.PluginVariable):
        return owner.get_attribute(trace, name)
    try:
        method = objects.class_constant(trace, owner.cls, "__getattribute__")
        if isinstance(owner, Constant) and (found := get_from_constant(trace, owner, name, method)):
            return found
        if method is object.__getattribute__ or isinstance(owner, Iterator):
            return generic_get(trace, owner, name)  # By far the commonest, so skip the dispatch.
        return calls.call_special(trace, owner, "__getattribute__", Constant(name))
    except exceptions.Raised as raised:
        if raised.matches(AttributeError):
            if found := calls.try_special(trace, owner, "__getattr__", Constant(name)):
                return found
        raise


def get_from_constant(trace: Trace, owner: Constant, name: str, method: Any) -> Variable | None:
    """Ask the real object, if its attributes cannot change or its `__getattribute__` is unknown."""
    is_fixed = kinds.KINDS.get(owner.cls, kinds.NO_KIND).has_fixed_attributes
    if is_fixed and hasattr(owner.real, name):
        return data.from_python(getattr(owner.real, name))
    if method in (None, object.__getattribute__) or registry.knows(method):
        return None
    if not hasattr(owner.real, name):
        raise no_attribute(trace, owner, name)
    if not callable(getattr(owner.real, name)) or name == "__origin__":
        return data.from_python(getattr(owner.real, name))
    return generic_get(trace, owner, name)


def find_attribute(trace: Trace, owner: Variable, name: str) -> Variable | None:
    """`getattr(owner, name, None)`"""
    with exceptions.suppress(AttributeError):
        return get_attribute(trace, owner, name)
    return None


def generic_get(trace: Trace, owner: Variable, name: str) -> Variable:
    """`object.__getattribute__`: a data descriptor, the instance's dict, then the class."""
    inherited = objects.class_attribute(trace, owner.cls, name)
    if inherited and is_data_descriptor(trace, inherited):
        return bind(trace, inherited, owner, owner.cls)
    if found := objects.own_attribute(trace, owner, name):
        return found
    if inherited:
        return bind(trace, inherited, owner, owner.cls)
    raise no_attribute(trace, owner, name)


def no_attribute(trace: Trace, owner: Variable, name: str) -> exceptions.Raised:
    message = f"'{name_in_errors(owner.cls)}' object has no attribute '{name}'"
    return attribute_error(trace, message, owner, name)


def attribute_error(trace: Trace, message: str, owner: Variable, name: str) -> exceptions.Raised:
    raised = exceptions.error(trace, AttributeError, message)
    raised.exception.fields.update(name=Constant(name), obj=owner)
    return raised


def name_in_errors(cls: type) -> str:
    is_dotted = objects.is_immutable(cls) and cls.__module__ != "builtins"
    return f"{cls.__module__}.{cls.__name__}" if is_dotted else cls.__name__


def is_data_descriptor(trace: Trace, value: Variable, needs_get: bool = True) -> bool:
    cls = reading.type_of(trace, value)
    return (not needs_get or bool(objects.class_attribute(trace, cls, "__get__"))) and any(
        objects.class_attribute(trace, cls, name) for name in ("__set__", "__delete__")
    )


def bind(trace: Trace, attribute: Variable, instance: Variable | None, cls: type) -> Variable:
    """What a class's attribute gives when it is reached through an instance, or the class."""
    kind = reading.type_of(trace, attribute)
    if kind in BOUND_TYPE:
        if instance is None:
            return attribute
        return new_object(BOUND_TYPE[kind], __func__=attribute, __self__=instance)
    bound = calls.try_special(trace, attribute, "__get__", instance or NONE, Constant(cls))
    return bound or attribute


def set_attribute(trace: Trace, owner: Variable, name: str, value: Variable | None) -> None:
    """`owner.name = value`, or with None, `del owner.name`."""
    if value is None:
        calls.call_special(trace, owner, "__delattr__", Constant(name))
    else:
        calls.call_special(trace, owner, "__setattr__", Constant(name), value)


def set_through_descriptor(
    trace: Trace, owner: Variable, name: str, value: Variable | None
) -> bool:
    descriptor = objects.class_attribute(trace, owner.cls, name)
    if not descriptor or not is_data_descriptor(trace, descriptor, needs_get=False):
        return False
    if value is None:
        calls.call_special(trace, descriptor, "__delete__", owner)
    else:
        calls.call_special(trace, descriptor, "__set__", owner, value)
    return True


def generic_set(trace: Trace, owner: Variable, name: str, value: Variable | None) -> None:
    """`object.__setattr__`: a data descriptor, or else the instance's dict."""
    if set_through_descriptor(trace, owner, name, value):
        return
    own = None if issubclass(owner.cls, type) else objects.instance_dict(trace, owner)
    if own and value:
        mappings.store(trace, own, Constant(name), value)
    elif not own or not mappings.remove(trace, own, Constant(name)):
        raise unsupported(f"changing the attribute {name!r} that a {owner.cls.__name__} lacks")
