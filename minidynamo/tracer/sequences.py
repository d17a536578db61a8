"""The items of lists and tuples, read from the real ones only when they are needed."""

import operator
from typing import Any

from minidynamo.guards.checks import Equal, is_present
from minidynamo.guards.sources import Item, Known, Length
from minidynamo.settings import config
from minidynamo.tracer import numbers, objects, reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Lazy, List, Object, Sequence, Variable


def guard_length(trace: Trace, container: Object, length: int) -> None:
    """Guard the length of a real container, before all of its items are read."""
    assert container.source
    if length > config.max_container_items:
        reason = f"{container.source.name} has more than config.max_container_items items"
        raise Unsupported(Break.LIMIT, reason)
    source = Length(container.source)
    numbers.refuse_if_it_keeps_changing(trace, source.name, length)
    trace.guard(Equal(source, length))


def items_of(trace: Trace, sequence: Sequence) -> list[Variable]:
    if sequence.items is None:
        assert sequence.source
        base = list if isinstance(sequence, List) else tuple
        real = list(base.__iter__(sequence.real))
        guard_length(trace, sequence, len(real))
        sequence.items = [
            Lazy(item, Item(sequence.source, Known(index))) for index, item in enumerate(real)
        ]
        if isinstance(sequence, List):
            sequence.items += sequence.appended
    return sequence.items


def length_of(trace: Trace, sequence: Sequence) -> Variable:
    """The length alone is a number like any other, so a growing list does not recompile."""
    if sequence.items is not None or not isinstance(sequence, List):
        return Constant(len(items_of(trace, sequence)))
    assert sequence.source
    length = reading.read(trace, Lazy(list.__len__(sequence.real), Length(sequence.source)))
    added = Constant(len(sequence.appended))
    return numbers.operate(trace, operator.add, length, added) or Constant(length.real + added.real)


def item_alone(trace: Trace, sequence: Sequence, index: Any) -> Variable | None:
    """One item of a real list, such as `history[-1]`, with no guard on the length. Or None."""
    if not isinstance(sequence, List) or sequence.items is not None or type(index) is not int:
        return None
    assert sequence.source
    if index < 0 and (index := index + len(sequence.appended)) >= 0:
        return sequence.appended[index]
    if not -list.__len__(sequence.real) <= index < list.__len__(sequence.real):
        return None
    source = Item(sequence.source, Known(index))
    trace.journal.note_read((sequence, index % list.__len__(sequence.real)))
    trace.guard(is_present(source, True))
    return Lazy(list.__getitem__(sequence.real, index), source)


def append(trace: Trace, sequence: List, item: Variable) -> None:
    trace.journal.record(sequence, list.append, sequence, item)
    if sequence.source:
        sequence.appended.append(item)
    if sequence.items is not None:
        sequence.items.append(item)


def is_plain(trace: Trace, sequence: Sequence) -> bool:
    """Whether C code that walks the stored items sees what a `for` loop would."""
    base = list if isinstance(sequence, List) else tuple
    return objects.inherits(trace, sequence.cls, "__iter__", base)
