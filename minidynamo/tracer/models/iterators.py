"""`next`, the methods of generators, and iterators over constants."""

import types

from minidynamo.tracer import calls, data, exceptions, generators, iteration, reading
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Iterator, Variable


@model(next)
def next_(trace: Trace, iterator: Variable, default: Variable | None = None, /) -> Variable:
    iterator = reading.read(trace, iterator)
    if default is None and not isinstance(iterator, Iterator):
        iteration.refuse_outside_iterator(iterator)
        return calls.call_special(trace, iterator, "__next__")
    if item := iteration.next_item(trace, iterator) or default:
        return item
    raise stop_iteration(trace, iterator)


def stop_iteration(trace: Trace, iterator: Variable) -> BaseException:
    returned = getattr(iterator, "returned", NONE)
    args = () if reading.is_none(trace, returned) else (returned,)
    return exceptions.error(trace, StopIteration, *args)


def traced_generator(value: Iterator) -> "generators.Generator":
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
    exception = exceptions.instantiate(trace, legacy[0] if legacy else thrown)
    if item := generator.resume(NONE, exception):
        return item
    raise stop_iteration(trace, generator)


@model(types.GeneratorType.close)
def close(trace: Trace, iterator: Iterator, /) -> None:
    traced_generator(iterator).close()


@model(*methods((str, bytes, range), "__iter__"))
def iterate_constant(trace: Trace, constant: Constant, /) -> Variable:
    items = iter(constant.real)
    return Iterator(type(items), map(Constant, items))


@model(range.__reversed__)
def reverse_range(trace: Trace, numbers: range, /) -> Variable:
    return iterate_constant(trace, Constant(numbers[::-1]))
