"""The methods of generators."""

import types

from minidynamo.tracer import data, generators, reading
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.models.iterators import stop_iteration
from minidynamo.tracer.opcodes.statements import instantiate
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Iterator, Variable


def traced_generator(value: Iterator) -> generators.Generator:
    assert isinstance(value, generators.Generator)  # Its class was checked, and it is not real.
    return value


@model(*methods(types.GeneratorType, "send __next__"))
def send(trace: Trace, generator: Iterator, sent: Variable = NONE, /) -> Variable:
    if item := traced_generator(generator).resume(NONE if reading.is_none(trace, sent) else sent):
        return item
    raise stop_iteration(trace, generator)


@model(types.GeneratorType.throw)
def throw(trace: Trace, iterator: Iterator, thrown: Variable, *legacy: Variable) -> Variable:
    generator = traced_generator(iterator)
    if legacy and reading.type_of(trace, legacy[0]) is not data.to_python(trace, thrown):
        raise unsupported("throw() with a class and separate arguments")
    if generator.is_finished or (generator.has_started and generator.is_delegating):
        raise unsupported("throw() into a generator that has finished, or is in `yield from`,")
    exception = instantiate(trace, legacy[0] if legacy else thrown)
    if item := generator.resume(NONE, exception):
        return item
    raise stop_iteration(trace, generator)


@model(types.GeneratorType.close)
def close(trace: Trace, iterator: Iterator, /) -> None:
    traced_generator(iterator).close()
