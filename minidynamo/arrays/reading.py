"""Reading an array, a scalar or a dtype from outside: its variable and its guards."""

from typing import Any

import numpy

from minidynamo.arrays.fake_array import FakeArray, refusal
from minidynamo.arrays.variable import Array
from minidynamo.guards.checks import Check, Equal, has_type, is_exactly
from minidynamo.guards.sources import Apply, Field, Source
from minidynamo.tensors import Storage
from minidynamo.tracer import numbers
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Object


def read_array(trace: Trace, real: numpy.ndarray, source: Source) -> Object | None:
    """An `Array`, or for one that no fake can stand for, an object that every op breaks on."""
    if id(real) in trace.objects:
        return None
    type_guard = trace.guard(has_type(source, type(real)))
    if reason := refusal(real):
        trace.break_guards += [type_guard, trace.guard(Equal(Apply(refusal, source), reason))]
        trace.objects[id(real)] = Object(type(real), source, real)
    else:
        guard_layout(trace, real, source)
        trace.objects[id(real)] = Array(FakeArray.of(real, Storage(is_input=True)), source, real)
    return trace.objects[id(real)]


def guard_layout(trace: Trace, real: numpy.ndarray, source: Source) -> None:
    numbers.refuse_if_it_keeps_changing(trace, f"{source.name}.shape", real.shape, is_number=True)
    for name in ("dtype", "shape", "strides"):
        trace.guard(Equal(Field(source, name), getattr(real, name)))
    trace.guard(is_exactly(Field(Field(source, "dtype"), "metadata"), real.dtype.metadata))
    for name in ("aligned", "writeable"):
        trace.guard(is_exactly(Field(Field(source, "flags"), name), getattr(real.flags, name)))


def read_number(trace: Trace, real: numpy.number, source: Source) -> Array | None:
    """Like a float, a NumPy float is a constant until it has changed, and then an input. After a
    break it has most likely come from data, and the default does not wait for that."""
    if isinstance(real, numpy.inexact):
        has_changed = trace.options.observe(source.name, repr(real)) > 1
        will_change = trace.options.is_resumed and trace.options.has_default_backend
        if (
            (has_changed or will_change)
            and trace.options.dynamic is not False
            and not refusal(real)
        ):
            trace.guard(has_type(source, type(real)))
            return Array(FakeArray.of(real, Storage(is_input=True)), source, real)
    numbers.refuse_if_it_keeps_changing(trace, source.name, repr(real), is_number=True)
    return None


def check_constant(real: Any, source: Source) -> Check:
    if text := exact_text(real):
        return Equal(Apply(exact_text, source), text)
    is_numeric = isinstance(real, numpy.dtype) and real.kind in "biufc"
    return Equal(source, real) if is_numeric else is_exactly(source, real)


def exact_text(real: Any) -> str | None:
    if issubclass(type(real), numpy.generic):
        return f"{real.dtype} {real.dtype.char} {real.item()!r}"  # Two C types are "int64".
    return repr(real) if type(real) is numpy.iinfo else None
