"""Objects whose death can be seen: they must die at the instruction where eager drops them.

A segment holds all that it was handed until its graph and its side effects are done. So where it
would let go of a suspended generator, or of something with a `__del__`, the graph breaks instead.
"""

import gc
import sys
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


def may_finalize(real: Any, spare_references: int) -> bool:
    """Whether dropping so many references may run code. Guards call this."""
    if type(real) in PLAIN or (type(real) is torch.Tensor and not weakref.getweakrefcount(real)):
        return False
    lives_on = sys.getrefcount(real) > spare_references + 2  # This frame's, and the call's.
    return not lives_on and has_finalizer(real)


def has_finalizer(real: Any) -> bool:
    """Whether its death may run code, or that of anything that it holds. Too much counts as yes."""
    level, seen = [real], set[int]()
    while level and len(seen) <= config.max_container_items:
        classes = set(map(type, level)) - PLAIN
        if any(lookup(cls, "__del__") is not MISSING for cls in classes):
            return True
        classes = {cls for cls in classes if not issubclass(cls, NOT_FOLLOWED)}
        level = [each for each in level if type(each) in classes] if classes else []
        if any(map(has_callback, filter(weakref.getweakrefcount, level))):
            return True
        holders = {id(x): x for x in level if type(x) is not torch.Tensor and id(x) not in seen}
        seen.update(holders)
        level = gc.get_referents(*map(without_globals, holders.values()))
    return bool(level)


def without_globals(real: Any) -> Any:
    """Those of a function live on."""
    return real.__closure__ if type(real) is types.FunctionType else real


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
