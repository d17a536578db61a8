"""Objects whose death can be seen: they must die at the instruction where eager drops them.

A segment holds all that it was handed until its graph and its side effects are done. So where it
would let go of a suspended generator, or of something with a `__del__`, the graph breaks instead.
"""

import gc
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from minidynamo._runtime import MISSING
from minidynamo.guards.sources import StackSlot, lookup
from minidynamo.settings import config
from minidynamo.tracer.values import Lazy, Variable, reachable

# These hold nothing, or else live on whatever happens to the object that refers to them.
NOT_FOLLOWED = (type, types.ModuleType, types.CodeType, types.BuiltinFunctionType)
PLAIN = frozenset({int, float, bool, str, bytes, types.NoneType, object})


def is_iterator(real: Any) -> bool:
    return lookup(type(real), "__next__") is not MISSING


def has_finalizer(real: Any) -> bool:
    """Whether its death may run code, or that of anything that it holds. Guards call this."""
    if type(real) in PLAIN or (type(real) is torch.Tensor and not weakref.getweakrefcount(real)):
        return False
    seen, pending = {id(real)}, [real]
    while pending and len(seen) <= config.max_container_items:
        current = pending.pop()
        if issubclass(type(current), NOT_FOLLOWED):
            continue
        if lookup(type(current), "__del__") is not MISSING or has_callback(current):
            return True
        is_function = type(current) is types.FunctionType  # Its globals live on.
        for part in (current.__closure__ or ()) if is_function else gc.get_referents(current):
            if type(part) not in PLAIN and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)
    return bool(pending)


def has_callback(real: Any) -> bool:
    references = (each for each in weakref.getweakrefs(real) if issubclass(type(each), weakref.ref))
    return any(each.__callback__ for each in references)


def may_have_finalizer(value: Variable) -> bool:
    """Any loop's iterator counts, since in another call it may wrap a generator."""
    if not isinstance(value, Lazy):
        return False
    is_of_a_loop = isinstance(value.source, StackSlot) and is_iterator(value.real)
    return is_of_a_loop or has_finalizer(value.real)


def held_by(*groups: Iterable[Variable]) -> set[int]:
    """The ids of the real objects that these values keep alive."""
    parts = (part for values in groups for value in values for part in reachable(value))
    return {id(getattr(part, "real", None)) for part in parts if part.source}
