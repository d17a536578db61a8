"""Deques that the traced code made. The real methods do the work, on a deque of values."""

from collections import deque
from typing import Any

from minidynamo.tracer import data, iteration
from minidynamo.tracer.models.classes import new_instance
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Deque, Iterator, Variable, new_tuple


@model(deque.__new__)
def new_deque(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
    return new_instance(deque, Deque(cls))


@model(deque.__init__)
def initialise(
    trace: Trace, queue: Deque, iterable: Variable | None = None, maxlen: Any = None
) -> None:
    queue.items = data.run(
        trace, deque, iteration.all_items(trace, iterable or new_tuple(())), maxlen
    )


def register(method: Any, convert: Any) -> None:
    @model(method)
    def apply(trace: Trace, queue: Deque, /, *args: Variable) -> Any:
        if method not in (deque.__len__, deque.__getitem__):
            trace.journal.allow_write(queue)
        return data.run(trace, method, queue.items, *(convert(trace, each) for each in args))


for _names, _convert in (
    ("append appendleft", lambda trace, value: value),
    ("__len__ __getitem__ pop popleft clear rotate", lambda trace, x: data.to_python(trace, x)),
):
    for _method in methods(deque, _names):
        register(_method, _convert)


def register_extension(method: Any, add: Any) -> None:
    @model(method)
    def extend(trace: Trace, queue: Deque, iterable: Variable, /) -> None:
        trace.journal.allow_write(queue)
        for item in list(queue.items) if iterable is queue else iteration.iterate(trace, iterable):
            add(queue.items, item)  # One by one, since a generator may look at the deque.


register_extension(deque.extend, deque.append)
register_extension(deque.extendleft, deque.appendleft)


@model(deque.__iter__)
def iterate(trace: Trace, queue: Deque, /) -> Variable:
    return Iterator(type(iter(deque())), iteration.unchanging(iter(queue.items)))
