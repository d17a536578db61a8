"""`next`, and iterators over constants."""

from minidynamo.tracer import calls, exceptions, iteration, reading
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


@model(*methods((str, bytes, range), "__iter__"))
def iterate_constant(trace: Trace, constant: Constant, /) -> Variable:
    items = iter(constant.real)
    return Iterator(type(items), map(Constant, items))


@model(range.__reversed__)
def reverse_range(trace: Trace, numbers: range, /) -> Variable:
    return iterate_constant(trace, Constant(numbers[::-1]))
