"""What an object stores: its `__dict__`, its fields, and the attributes of its class.

No protocol runs here. `attributes` builds Python's attribute lookup on top of this.
"""

import gc
import threading
import types
from typing import Any

from minidynamo import _runtime
from minidynamo._runtime import MISSING
from minidynamo.guards.checks import is_exactly, is_present
from minidynamo.guards.sources import (
    Apply,
    ClassAttribute,
    Field,
    InstanceDict,
    Item,
    Known,
    Proxied,
    lookup,
)
from minidynamo.tracer import mappings, reading
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.journal import DeferredCall
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Dict, Lazy, Object, Tensor, Variable, new_dict

IMMUTABLE_TYPE_FLAG = 1 << 8


def is_immutable(cls: type) -> bool:
    return bool(cls.__flags__ & IMMUTABLE_TYPE_FLAG)


def field(trace: Trace, owner: Object, name: str) -> Variable | None:
    """What a descriptor written in C gives for this object, or None if it is empty."""
    trace.journal.note_read((owner, name))
    if name not in owner.fields and owner.source:
        real, source = real_field(owner, name)
        if owner.cls is types.CellType or not is_immutable(lookup(owner.cls, name).__objclass__):
            trace.guard(is_present(source, real is not MISSING))
        owner.fields[name] = reading.outside(real, source)
    return owner.fields.get(name)


def real_field(owner: Object, name: str) -> tuple[Any, Field]:
    assert owner.source
    try:
        real = lookup(owner.cls, name).__get__(owner.real, owner.cls)
    except (AttributeError, ValueError):
        real = MISSING
    return real, Field(owner.source, name)


def set_field(trace: Trace, owner: Object, name: str, value: Variable | None) -> None:
    """With None, empty the field."""
    journal, place = trace.journal, (owner, Constant(name))
    journal.record(owner, object.__setattr__, *place, value or NONE, label=("store", name))
    journal.forget(owner, ("delete", name))
    if value is None:
        journal.record(owner, object.__delattr__, *place, label=("delete", name))
    if owner.source and not isinstance(owner, Tensor):
        if issubclass(owner.cls, threading.local):
            raise unsupported("writing to a slot of a threading.local")
        load = DeferredCall(object.__getattribute__, place) if name in owner.fields else None
        old = owner.fields[name] if load else Lazy(*real_field(owner, name))
        journal.overwrite((owner, name), old or Constant(MISSING), load)
    owner.fields[name] = value


def instance_dict(trace: Trace, owner: Variable) -> Dict | None:
    if issubclass(owner.cls, threading.local) and isinstance(owner, Object) and owner.source:
        # Each thread has a dict of its own, which only the type's own lookup can find.
        source = Apply(threading.local.__getattribute__, owner.source, Known("__dict__"))
        if owner.attributes is None:
            real = threading.local.__getattribute__(owner.real, "__dict__")
            owner.attributes = reading.read(trace, Lazy(real, source))
        return owner.attributes
    if not owner.cls.__dictoffset__:
        return None
    if isinstance(owner, Constant):
        real = _runtime.instance_dict(owner.real)
        known: Any = trace.objects.get(id(real))
        return known or reading.read(trace, Lazy(real, InstanceDict(Known(owner.real))))
    assert isinstance(owner, Object)
    if owner.attributes is None and owner.source:
        lazy = Lazy(_runtime.instance_dict(owner.real), InstanceDict(owner.source))
        owner.attributes = reading.read(trace, lazy)
    elif owner.attributes is None:
        owner.attributes = new_dict()
        owner.attributes.owner, owner.attributes.serial = owner, owner.serial
    return owner.attributes


def own_attribute(trace: Trace, owner: Variable, name: str) -> Variable | None:
    """The entry of that name in the object's `__dict__`. A new object has none until it is set."""
    if isinstance(owner, Object) and not (owner.source or owner.attributes):
        return None
    own = instance_dict(trace, owner)
    return own and mappings.lookup(trace, own, Constant(name))


def class_attribute(trace: Trace, cls: type, name: str) -> Variable | None:
    """The first entry of that name along the MRO, unbound."""
    if name in trace.written_class_attributes:
        return search(trace, mro_of(trace, cls), name)
    if (cls, name) not in trace.class_attributes:
        real, source = lookup(cls, name), ClassAttribute(cls, name)
        if not is_immutable(cls):
            trace.guard(is_present(source, real is not MISSING))
        trace.class_attributes[cls, name] = wrap(cls, real, source)
    return trace.class_attributes[cls, name]


def wrap(cls: type, real: Any, source: Any) -> Variable | None:
    if real is not MISSING and is_immutable(cls) and reading.is_constant(real):
        return Constant(real)
    return reading.outside(real, source)


def search(trace: Trace, classes: tuple[type, ...], name: str) -> Variable | None:
    """The first entry of that name in the classes' own dicts."""
    for cls in classes:
        if is_immutable(cls):
            found = wrap(cls, cls.__dict__.get(name, MISSING), ClassAttribute(cls, name))
        else:
            found = mappings.lookup(trace, class_dict(trace, cls), Constant(name))
        if found:
            return found
    return None


def is_subclass(trace: Trace, cls: type, base: type) -> bool:
    """Whether `base` is in the MRO of `cls`, which an assignment to `__bases__` can change."""
    answer = base in cls.__mro__
    has_own_layout = is_immutable(base) and not issubclass(base, BaseException)
    if not (cls is base or is_immutable(cls) or has_own_layout):
        trace.guard(is_exactly(Apply(type.__subclasscheck__, Known(base), Known(cls)), answer))
    return answer


def pinned(trace: Trace, cls: type, name: str) -> Any:
    """A special method that is not called, but decides what the tracer does."""
    real = lookup(cls, name)
    if not is_immutable(cls):
        trace.guard(is_exactly(ClassAttribute(cls, name), real))
    return real


def inherits(trace: Trace, cls: type, name: str, base: type) -> bool:
    """Whether `cls` has `base`'s own version of a special method."""
    return pinned(trace, cls, name) is pinned(trace, base, name)


def mro_of(trace: Trace, cls: type) -> tuple[type, ...]:
    """Guarded class by class, since a guard on the tuple would keep them alive."""
    if not is_immutable(cls):
        source = Field(Known(cls), "__mro__")
        for index, base in enumerate(cls.__mro__[1:], 1):  # The last is always `object`.
            trace.guard(is_exactly(Item(source, Known(index)), base))
    return cls.__mro__


def class_dict(trace: Trace, cls: type) -> Dict:
    if cls not in trace.class_dicts:
        source = Proxied(Field(Known(cls), "__dict__"))
        (real,) = gc.get_referents(type.__dict__["__dict__"].__get__(cls))
        trace.class_dicts[cls] = reading.read(trace, Lazy(real, source))
        trace.class_dicts[cls].owner = Constant(cls)
    return trace.class_dicts[cls]


def class_constant(trace: Trace, cls: type, name: str) -> Any:
    """A class attribute if it is a constant, such as a method written in C. Otherwise None."""
    found = class_attribute(trace, cls, name)
    found = found and reading.read(trace, found)
    return found.real if isinstance(found, Constant) else None
