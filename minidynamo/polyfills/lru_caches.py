"""Calling a function under `functools.lru_cache` (Dynamo ignores the cache, and inlines).

The cache may hold what the function would no longer give, and a hit skips the function's effects.
So a hit is a guarded read, and a miss is a break, after which the next call finds a hit.

A function that a trial shows to have no effects needs no break. Given constants, it is called now.
Otherwise it is inlined, so that sizes stay symbolic, under a guard that the cache holds nothing
different. In every case the real cache hears of the use, after the graph.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from minidynamo._runtime import MISSING
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import ResumePoint
from minidynamo.guards.checks import is_exactly, is_present
from minidynamo.guards.sources import Apply, Known, Source
from minidynamo.polyfills.objects import get_function
from minidynamo.polyfills.real_caches import (
    after_early_use,
    cached_result,
    is_missing_or_equal,
    split,
    use_cache,
)
from minidynamo.tensors import hint_of, torch_private
from minidynamo.tracer import attributes, calls, data, numbers, reading
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Restart, Unsupported
from minidynamo.tracer.journal import DeferredCall
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.root import RootFrame
from minidynamo.tracer.trace import Options, Trace
from minidynamo.tracer.values import (
    Constant,
    Dict,
    Lazy,
    List,
    Number,
    Object,
    Variable,
    new_tuple,
    reachable,
)

LRU_CACHE = type(functools.cache(len))
model(*methods(LRU_CACHE, "__get__"))(get_function)


@model(*methods(LRU_CACHE, "__call__"))
def call_cached(trace: Trace, wrapper: Object, /, *args: Variable, **kwargs: Variable) -> Variable:
    if isinstance(trace.options, Trial):
        raise LeaveUncompiled("using a cache is an effect")
    call = CachedCall(trace, wrapper, tuple(kwargs), [*args, *kwargs.values()])
    is_hit = call.cached is not MISSING
    if not is_hit and call.is_constant and call.can_be_made_now():
        call.make_now()
    result = call.inline() if call.is_symbolic or not is_hit else None
    result = result or call.read()
    (use,) = trace.options.history.get(call.label, [use_cache])
    trace.journal.cache_hits.append(DeferredCall(use, call.arguments))
    return result


class CachedCall:
    """What must be remembered from one trace to the next is kept in `options.history`."""

    def __init__(
        self, trace: Trace, wrapper: Object, keywords: tuple[str, ...], given: list[Variable]
    ) -> None:
        self.trace, self.wrapper, self.keywords, self.given = trace, wrapper, keywords, given
        self.arguments = (data.from_python(keywords), wrapper, *given)
        self.reals, sources = zip(*(locate(trace, each) for each in self.arguments), strict=True)
        self.source = Apply(cached_result, *sources)
        self.label = f"early call of {self.source.name}"
        self.cached = data.run(trace, cached_result, *self.reals)
        parts = [reading.read(trace, part) for part in reachable(new_tuple(given))]
        self.is_symbolic = any(isinstance(part, Number) for part in parts)
        has_object = any(isinstance(part, Object) and part.source for part in parts)
        self.is_constant = not (self.is_symbolic or has_object)

    def read(self) -> Variable:
        guard = self.trace.guard(is_present(self.source, self.cached is not MISSING))
        if self.cached is MISSING:
            self.trace.break_guards.append(guard)
            name = getattr(self.wrapper.real, "__name__", "a function")
            raise Unsupported(Break.CACHE_MISS, f"{name}() has no result in its lru_cache yet")
        return Lazy(self.cached, self.source)

    def can_be_made_now(self) -> bool:
        """Not twice, and not if that would push out a result that the trace has read."""
        _, _, room, size = self.wrapper.real.cache_info()
        if size == room or self.label in self.trace.options.history:
            return False
        if getattr(self.wrapper.real, torch_private.CONSTANT_MARK, False):
            return True
        graph, result = self.trace.graph, self.trial_result
        if result is None or not (graph.may_raise or graph.parent):
            return result is not None
        # Here eager may make the call later or never. So it is inlined if its result allows that,
        # and otherwise breaks the graph, unless the user has forbidden breaks.
        return self.trace.options.fullgraph and not is_plain(result)

    def make_now(self) -> NoReturn:
        try:
            use_cache(*self.reals)
        except Exception:
            raise Unsupported(Break.RAISES, "a function under lru_cache raises") from None
        self.trace.options.history[self.label] = {after_early_use()}
        raise Restart

    def inline(self) -> Variable | None:
        trace, history = self.trace, self.trace.options.history
        must_be_real = f"results of {locate(trace, self.wrapper)[1].name}"
        if must_be_real in history or not (self.trial_result and is_plain(self.trial_result)):
            return None

        def start_again() -> NoReturn:
            history[must_be_real] = set()
            raise Restart

        args, kwargs = split(self.keywords, tuple(self.given))
        function = attributes.get_attribute(trace, self.wrapper, "__wrapped__")
        result = calls.call(trace, function, list(args), kwargs)
        traced, source = locate(trace, result)
        if not is_missing_or_equal(self.cached, traced):
            start_again()
        trace.guard(is_exactly(Apply(is_missing_or_equal, self.source, source), True))
        return as_copy(result, start_again)

    @functools.cached_property
    def trial_result(self) -> Variable | None:
        """What the function gives in a trace of its own, on the real arguments. None if it does
        more than compute a Python value, or reads what has writes waiting in the journal."""
        program, function = decode(call_wrapped.__code__), call_wrapped
        values = (self.wrapper.real, *split(self.keywords, self.reals[2:]))
        start = ResumePoint(0, program.parameters)
        frame = RootFrame(program, start, function, values, Trial(dynamic=False), None)  # type: ignore[arg-type]
        trial, journal = frame.trace, self.trace.journal
        try:
            result = frame.trace_segment()
        except (Unsupported, LeaveUncompiled):
            return None
        finally:
            trial.torch_state.restore()
        has_effects = trial.journal.writes or trial.graph.op_count or trial.torch_state.guards
        is_stale = any(id(written.real) in trial.objects for written in journal.writes)
        return None if has_effects or is_stale or self.trace.written_class_attributes else result


class Trial(Options):
    pass


def call_wrapped(wrapper: Any, args: Any, kwargs: Any) -> Any:
    return wrapper.__wrapped__(*args, **kwargs)


# Plain data: constants, numbers and objects from outside, in new tuples, lists and dicts


def tuple_of(*items: Any) -> tuple[Any, ...]:
    return items


def is_plain(value: Variable) -> bool:
    made = (part for part in reachable(value) if not part.source)
    return all(isinstance(part, Constant | Number) or is_container(part) for part in made)


def is_container(value: Variable) -> bool:
    return not value.source and value.cls in (tuple, torch.Size, list, dict)


def locate(trace: Trace, value: Variable) -> tuple[Any, Source]:
    """The real value or a copy of it, and a source that gives that. No symbol is specialized."""
    value = reading.read(trace, value)
    if isinstance(value, Number):
        return hint_of(value.symbolic), numbers.source_of_number(trace, value)
    if isinstance(value, Object) and value.source:
        return value.real, value.source
    if not is_container(value):
        real = data.to_python(trace, value)
        return real, Known(real)
    parts = map(new_tuple, value.entries.values()) if isinstance(value, Dict) else value.items
    located = [locate(trace, part) for part in parts]
    source = Apply(tuple_of, *(source for _, source in located))
    real = value.cls(real for real, _ in located)
    return real, source if value.cls is tuple else Apply(value.cls, source)


def as_copy(value: Variable, start_again: Callable[[], None]) -> Variable:
    """The real result is shared with the cache. What was traced will do for reading it, no more."""
    for part in reachable(value):
        if isinstance(part, List | Dict) and not part.source:
            part.need_original = start_again  # type: ignore[method-assign]
    return value
