"""The items of lists and tuples, read from the real ones only when they are needed."""

import operator
from collections.abc import Iterator
from typing import Any

from minidynamo.guards.checks import Equal, is_present
from minidynamo.guards.sources import Item, Known, Length
from minidynamo.settings import config
from minidynamo.tracer import data, numbers, objects, reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.journal import LENGTH, Call, Place
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Lazy, List, Object, Sequence, Variable


def guard_length(trace: Trace, container: Object, length: int) -> None:
    """Fix the length of a real container, before all of its items are read."""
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


def take_back(trace: Trace, sequence: List) -> Variable | None:
    """Pop what was just appended to a real list, which then need not hear of either. Or None."""
    label, last = next(reversed(trace.journal.writes.get(sequence, {}).items()), (None, None))
    if last is None or last.function is not list.append:
        return None
    trace.journal.allow_write(sequence)
    trace.journal.forget(sequence, label)
    if sequence.items is not None:
        sequence.items.pop()
    return sequence.appended.pop()


def store(trace: Trace, sequence: List, index: int, value: Variable) -> None:
    """`sequence[index] = value`"""
    items = items_of(trace, sequence)
    if sequence.appended or not -len(items) <= index < len(items):
        return edit(trace, sequence, list.__setitem__, index, value, leaving=index)
    index %= len(items)
    label = ("store", index) if sequence.shifts == 0 else ("store", index, sequence.shifts)
    trace.journal.record(sequence, list.__setitem__, sequence, Constant(index), value, label=label)
    for place in places_of(sequence, [items[index]]):
        trace.journal.overwrite(*place)
    items[index] = value


def edit(trace: Trace, sequence: List, method: Any, *arguments: Any, leaving: Any = None) -> Any:
    """Call a method that may shift the items. Those at the index `leaving` lose their places."""
    items = items_of(trace, sequence)
    before = list(items) if sequence.source else []
    result = data.run(trace, method, items, *arguments)
    trace.journal.record(sequence, method, sequence, *map(data.from_python, arguments))
    if sequence.source:
        sequence.shifts += 1
        length = Constant(list.__len__(sequence.real))
        trace.journal.remove((sequence, LENGTH), length, Call(list.__len__, (sequence,)))
        gone = [] if leaving is None else before[leaving]
        for place in places_of(sequence, gone if isinstance(gone, list) else [gone]):
            trace.journal.remove(*place)
    return result


def places_of(sequence: List, items: list[Variable]) -> Iterator[tuple[Place, Variable, Call]]:
    """For those of the items that the real list holds: where, and the call that loads each."""
    for item in items:
        if isinstance(item.source, Item) and item.source.operands[0] is sequence.source:
            index = item.source.operands[1].constant
            yield (sequence, index), item, Call(list.__getitem__, (sequence, Constant(index)))


def is_plain(trace: Trace, sequence: Sequence) -> bool:
    """Whether C code that walks the stored items sees what a `for` loop would."""
    base = list if isinstance(sequence, List) else tuple
    return objects.inherits(trace, sequence.cls, "__iter__", base)
