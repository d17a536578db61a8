"""Reading a NumPy array or scalar from outside: its fake and its guards."""

from typing import Any

import numpy

from minidynamo.arrays.fake_array import FakeArray, refusal
from minidynamo.guards.checks import Equal, has_type, is_exactly
from minidynamo.guards.sources import Apply, Field, Source
from minidynamo.tensors import Storage
from minidynamo.tracer import data, numbers, reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Array, Object


def read_array(trace: Trace, real: numpy.ndarray, source: Source) -> Object:
    """An `Array`, or for one that no fake can stand for, an object that every op breaks on."""
    if reason := refusal(real):
        trace.obstacles.append(trace.guard(has_type(source, type(real))))
        trace.obstacles.append(trace.guard(Equal(Apply(refusal, source), reason)))
        return Object(type(real), source, real)
    numbers.refuse_if_it_keeps_changing(trace, f"{source.name}.shape", real.shape, is_number=True)
    for name in ("dtype", "shape", "strides"):
        trace.guard(Equal(Field(source, name), getattr(real, name)))
    trace.guard(is_exactly(Field(Field(source, "dtype"), "metadata"), real.dtype.metadata))
    flags = Field(source, "flags")
    for name in ("aligned", "writeable"):
        trace.guard(is_exactly(Field(flags, name), getattr(real.flags, name)))
    return Array(FakeArray.of(real, Storage(is_input=True)), source, real)


def read_scalar(trace: Trace, real: numpy.inexact, source: Source) -> Array | None:
    """Like a float, a NumPy float is a constant until it has changed, and then an input."""
    has_changed = numbers.observe(trace, source.name, real) > 1
    if not has_changed or trace.options.dynamic is False or refusal(real):
        return None
    trace.guard(has_type(source, type(real)))
    return Array(FakeArray.of(real, Storage(is_input=True)), source, real)


def can_be_fixed(array: Array) -> bool:
    return array.recipe is not None or (array.fake.is_scalar and array.source is not None)


def fix(trace: Trace, array: Array) -> Any:
    """The present value of a scalar that depends on no array's data, under a guard."""
    if not can_be_fixed(array):
        raise Unsupported(Break.TENSOR_DATA, "the data of an array is needed as a Python value")
    if array.recipe:
        return data.to_python(trace, data.fold(trace, *array.recipe))
    assert array.source
    numbers.refuse_if_it_keeps_changing(trace, array.source.name, array.real, is_number=True)
    trace.guard(reading.constant_check(array.real, array.source))
    return array.real
