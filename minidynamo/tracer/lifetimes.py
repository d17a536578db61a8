"""Objects whose death can be seen: they must die at the instruction where eager drops them.

A segment holds all that it was handed until its graph and its side effects are done. So where it
would let go of a suspended generator, or of something with a `__del__`, the graph breaks instead.
"""

import gc
import types
import weakref
from collections.abc import Iterable
from typing import Any

from minidynamo._runtime import MISSING
from minidynamo.guards.sources import StackSlot, lookup
from minidynamo.tracer.values import Lazy, Value, reachable

HOLDERS = (list, tuple, dict, set, types.MethodType)


def is_iterator(real: Any) -> bool:
    return lookup(type(real), "__next__") is not MISSING


def has_finaliser(real: Any, depth: int = 3) -> bool:
    """Whether its death runs code, or that of something which it visibly holds."""
    cls = type(real)
    if issubclass(cls, type):
        return False
    references = (each for each in weakref.getweakrefs(real) if issubclass(type(each), weakref.ref))
    if lookup(cls, "__del__") is not MISSING or any(each.__callback__ for each in references):
        return True
    parts = gc.get_referents(real)[:20] if depth and (cls in HOLDERS or is_iterator(real)) else ()
    return any(has_finaliser(part, depth - 1) for part in parts)


def is_mortal(value: Value) -> bool:
    """Any loop's iterator counts, since in another call it may wrap a generator."""
    if not isinstance(value, Lazy):
        return False
    is_of_a_loop = isinstance(value.source, StackSlot) and is_iterator(value.real)
    return is_of_a_loop or has_finaliser(value.real)


def held_by(*groups: Iterable[Value]) -> set[int]:
    """The ids of the real objects that these values keep alive."""
    parts = (part for values in groups for value in values for part in reachable(value))
    return {id(getattr(part, "real", None)) for part in parts if part.source}
