"""The functions and objects of the standard library that keep state in C."""

import contextvars
import functools
import gc
import os
import sys
import threading
import types
import weakref
from typing import Any

from minidynamo._runtime import MISSING
from minidynamo.guards.checks import is_present
from minidynamo.guards.sources import Apply, Known, Source
from minidynamo.tracer import data, reading
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.journal import DeferredCall
from minidynamo.tracer.models.classes import new_instance
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Lazy, Object, Variable, new_object

LRU_CACHE = type(functools.cache(os.getcwd))


def register_reading(getter: Any) -> None:
    @model(getter)
    def read(trace: Trace, /) -> Variable:
        return Lazy(getter(), Apply(getter))


for _getter in (sys.getrecursionlimit, threading.get_ident):
    register_reading(_getter)


def source_of(trace: Trace, value: Variable) -> tuple[Any, Source]:
    value = reading.read(trace, value)
    if isinstance(value, Object) and value.source:
        return value.real, value.source
    real = data.to_python(trace, value)
    return real, Known(real)


@model(contextvars.ContextVar.get)
def get_context_variable(
    trace: Trace, variable: Object, default: Variable | None = None, /
) -> Variable:
    assert variable.source
    source = Apply(contextvars.ContextVar.get, variable.source, Known(MISSING))
    real = variable.real.get(MISSING)
    trace.guard(is_present(source, real is not MISSING))
    if real is not MISSING:
        return Lazy(real, source)
    if default is not None:
        return default
    try:
        return Lazy(variable.real.get(), Apply(contextvars.ContextVar.get, variable.source))
    except LookupError:
        raise Unsupported(Break.RAISES, "a context variable has no value") from None


@model(weakref.ref.__call__)
def dereference(trace: Trace, reference: Object, /) -> Variable:
    if trace.journal.writes or trace.has_dropped:
        raise unsupported("a weak reference, whose target this graph may have let die,")
    assert reference.source
    return Lazy(weakref.ref.__call__(reference.real), Apply(weakref.ref.__call__, reference.source))


def cached_result(wrapper: Any, *args: Any) -> Any:
    """What an `lru_cache` would return without calling its function, or MISSING.

    Calling it would count as a use. So this looks at what the garbage collector is shown: the
    class, then key, result and class of each link if the cache is bounded, and then the table.
    """
    key = args[0] if len(args) == 1 and type(args[0]) in (str, int) else args
    parts = gc.get_referents(wrapper)
    size = wrapper.cache_info().currsize
    if wrapper.cache_info().maxsize is None:
        return parts[1].get(key, MISSING)
    links = dict(zip(parts[1 : 3 * size : 3], parts[2 : 3 * size : 3], strict=True))
    return links.get(key, MISSING)


@model(*methods(LRU_CACHE, "__call__"))
def call_cached(trace: Trace, wrapper: Object, /, *args: Variable) -> Variable:
    """A hit is a guarded read. A miss is a break, after which the next call will find a hit."""
    reals, sources = zip(*(source_of(trace, each) for each in (wrapper, *args)), strict=True)
    source, real = Apply(cached_result, *sources), data.run(trace, cached_result, *reals)
    guard = trace.guard(is_present(source, real is not MISSING))
    if real is MISSING:
        trace.break_guards.append(guard)
        raise Unsupported(Break.UNKNOWN_CALL, "a function under lru_cache has no cached result yet")
    trace.journal.cache_hits.append(DeferredCall(LRU_CACHE.__call__, (wrapper, *args)))
    return Lazy(real, source)


@model(*methods(LRU_CACHE, "__get__"))
def bind_cached(
    trace: Trace, wrapper: Variable, instance: Variable, cls: Variable = NONE, /
) -> Variable:
    if reading.is_none(trace, instance):
        return wrapper
    return new_object(types.MethodType, __func__=wrapper, __self__=instance)


@model(types.SimpleNamespace.__new__)
def new_namespace(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
    return new_instance(types.SimpleNamespace, Object(cls))
