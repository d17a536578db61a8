"""The iterator protocol. A loop is unrolled: the tracer simply runs it."""

import operator
from collections.abc import Callable
from collections.abc import Iterator as HostIterator
from dataclasses import dataclass
from typing import Any

from minidynamo.guards.sources import StackSlot
from minidynamo.settings import config
from minidynamo.tracer import attributes, calls, data, exceptions, objects, reading, sequences
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Iterator, Sequence, Variable


def get_iterator(trace: Trace, iterable: Variable) -> Variable:
    """`iter(iterable)`"""
    iterable = reading.read(trace, iterable)
    if isinstance(iterable, Iterator) or is_outside_iterator(iterable):
        return iterable
    if found := calls.try_special(trace, iterable, "__iter__"):
        return found
    if not objects.class_attribute(trace, iterable.cls, "__getitem__"):
        raise exceptions.error(
            trace, TypeError, f"'{attributes.name_in_errors(iterable.cls)}' object is not iterable"
        )
    real = iter(Subscripts(trace, iterable))
    return Iterator(type(real), real)


@dataclass
class Subscripts:
    """A real sequence for a traced one, which the real `iter` or `reversed` can walk."""

    trace: Trace
    owner: Variable

    def __len__(self) -> int:
        return data.to_python(self.trace, calls.call(self.trace, Constant(len), [self.owner]))

    def __getitem__(self, index: int) -> Variable:
        with exceptions.suppress(IndexError, StopIteration):
            return calls.call(self.trace, Constant(operator.getitem), [self.owner, Constant(index)])
        raise IndexError


def is_outside_iterator(value: Variable) -> bool:
    return bool(value.source) and objects.is_immutable(value.cls) and hasattr(value.cls, "__next__")


def refuse_outside_iterator(value: Variable) -> None:
    """The position of an iterator written in C can be neither guarded nor replayed."""
    if is_outside_iterator(value):
        assert value.source
        is_sequel = isinstance(value.source, StackSlot)
        reason = f"a {value.cls.__name__} from outside can only be advanced for real"
        raise Unsupported(Break.SEQUEL if is_sequel else Break.OUTSIDE_ITERATOR, reason)


def next_item(trace: Trace, iterator: Variable) -> Variable | None:
    """`next(iterator)`, or None at the end."""
    iterator = reading.read(trace, iterator)
    with exceptions.suppress(StopIteration):  # A function that `map` calls may raise it too.
        if isinstance(iterator, Iterator):
            trace.journal.allow_write(iterator)
            return natively(next, iterator.items, None)
        refuse_outside_iterator(iterator)
        return calls.call_special(trace, iterator, "__next__")
    return None


def iterate(trace: Trace, iterable: Variable) -> HostIterator[Variable]:
    iterator = get_iterator(trace, iterable)
    for _ in range(config.max_container_items + 1):
        if (item := next_item(trace, iterator)) is None:
            return
        yield item
    raise Unsupported(Break.LIMIT, "an iterable has more than config.max_container_items items")


def natively(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of CPython's on variables. If it objects, as to a dict that has changed
    during iteration, it will do so in eager too."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # From a call back to the tracer.
            raise
        raise Unsupported(Break.RAISES, str(error)) from None


def all_items(trace: Trace, iterable: Variable) -> list[Variable]:
    iterable = reading.read(trace, iterable)
    if isinstance(iterable, Sequence) and iterable.cls in (tuple, list):
        return list(sequences.items_of(trace, iterable))
    return list(iterate(trace, iterable))
