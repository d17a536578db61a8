"""The methods of containers that take items out, move or repeat them, and deques.

On a container from outside, a change is a write for the journal, which depends on what was there.
"""

import types
from collections import OrderedDict, deque
from typing import Any

from minidynamo.guards.sources import Item
from minidynamo.settings import config
from minidynamo.tracer import (
    data,
    exceptions,
    iteration,
    mappings,
    reading,
    sequences,
    values,
)
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.journal import LENGTH, DeferredCall
from minidynamo.tracer.models import lists
from minidynamo.tracer.models.classes import register_new
from minidynamo.tracer.models.dicts import DICTS
from minidynamo.tracer.models.lists import SEQUENCES, like
from minidynamo.tracer.registry import methods, model, model_of_each
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Deque, Dict, List, Sequence, Variable, new_object

# Lists


ALL, NOTHING = slice(None), slice(0)
LEAVING = {list.clear: ALL, list.reverse: NOTHING, list.insert: NOTHING}
"""Which items a method takes out of a list, unless its first argument says that."""


@model_of_each(list.__delitem__, list.clear, list.reverse)
def edit(method: Any, trace: Trace, sequence: List, /, *arguments: Any) -> Any:
    """Call a method that may shift the items."""
    items = sequences.items_of(trace, sequence)
    before = list(items) if sequence.source else []
    result = data.run(trace, method, items, *arguments)
    trace.journal.record(sequence, method, sequence, *map(data.from_python, arguments))
    if sequence.source:
        length = Constant(list.__len__(sequence.real))
        trace.journal.remove((sequence, LENGTH), length, DeferredCall(list.__len__, (sequence,)))
        gone = before[LEAVING.get(method) or arguments[0]]
        for item in gone if isinstance(gone, list) else [gone]:
            note_loss(trace.journal.remove, sequence, item)
    return result


def note_loss(note: Any, sequence: List, item: Variable) -> None:
    """If the real list holds the item, tell the journal where, and which call loads it."""
    if isinstance(item.source, Item) and item.source.operands[0] is sequence.source:
        index = item.source.operands[1].constant
        note((sequence, index), item, DeferredCall(list.__getitem__, (sequence, Constant(index))))


@model(list.__setitem__)
def set_item(trace: Trace, sequence: List, index: Any, value: Variable, /) -> None:
    """An item that is still in its first place is overwritten, as an attribute is."""
    items = sequences.items_of(trace, sequence)
    was_edited = sequence.appended or (sequence, LENGTH) in trace.journal.premises  # See `edit`.
    if was_edited or not isinstance(index, int) or not -len(items) <= index < len(items):
        stored = iteration.all_items(trace, value) if isinstance(index, slice) else value
        return edit(list.__setitem__, trace, sequence, index, stored)
    index %= len(items)
    label = "store", index
    trace.journal.record(sequence, list.__setitem__, sequence, Constant(index), value, label=label)
    note_loss(trace.journal.overwrite, sequence, items[index])
    items[index] = value


@model(list.insert)
def insert(trace: Trace, sequence: List, index: int, item: Variable, /) -> None:
    edit(list.insert, trace, sequence, index, item)


@model(list.pop)
def pop(trace: Trace, sequence: List, index: int = -1, /) -> Variable:
    """If that was just appended to a real list, the list need not hear of either."""
    label, last = next(reversed(trace.journal.writes.get(sequence, {}).items()), (None, None))
    if index != -1 or last is None or last.function is not list.append:
        return edit(list.pop, trace, sequence, index)
    trace.journal.allow_write(sequence)
    trace.journal.forget(sequence, label)
    if sequence.items is not None:
        sequence.items.pop()
    return sequence.appended.pop()


@model(list.__iadd__)
def add_in_place(trace: Trace, sequence: List, iterable: Variable, /) -> Variable:
    if hasattr(reading.type_of(trace, iterable), "__radd__") and not isinstance(iterable, Sequence):
        raise Unsupported(Break.PYTHON, "`list += x` is not traced where x has an __radd__")
    lists.extend(trace, sequence, iterable)
    return sequence


@model(*methods(SEQUENCES, "__mul__ __rmul__"))
def repeat(trace: Trace, sequence: Sequence, times: int, /) -> Variable:
    items = sequences.items_of(trace, sequence)
    if len(items) * times > config.max_container_items:
        raise Unsupported(Break.LIMIT, "a sequence has more than config.max_container_items items")
    return like(sequence, items * times)


# Named tuples


@model(*methods(reading.TUPLE_FIELD, "__get__"))
def get_tuple_field(
    trace: Trace, getter: Constant, instance: Variable, cls: Variable = values.NONE, /
) -> Variable:
    owner = reading.read(trace, instance)
    if not isinstance(owner, values.Sequence):
        return getter
    _, (index, _) = getter.real.__reduce__()
    return sequences.items_of(trace, owner)[index]


# Dicts


@model(*methods(DICTS, "pop"))
def pop_key(
    trace: Trace, mapping: Dict, key: Variable, default: Variable | None = None, /
) -> Variable:
    found = mappings.remove(trace, mapping, key) or default
    if found is None:
        raise exceptions.error(trace, KeyError, key)
    return found


@model(*methods(DICTS, "__delitem__"))
def delete_key(trace: Trace, mapping: Dict, key: Variable, /) -> None:
    pop_key(trace, mapping, key)


@model(*methods(DICTS, "clear"))
def clear_dict(trace: Trace, mapping: Dict, /) -> None:
    for key, _ in list(mappings.entries_of(trace, mapping).values()):
        mappings.remove(trace, mapping, key)


@model(OrderedDict.move_to_end)
def move_to_end(trace: Trace, mapping: Dict, key: Variable, last: bool = True) -> None:
    found = mappings.lookup(trace, mapping, key)
    if found is None:
        raise exceptions.error(trace, KeyError, key)
    moved, journal = mappings.key_of(trace, key), trace.journal
    label = "move", moved
    journal.forget(mapping, label)
    journal.record(mapping, OrderedDict.move_to_end, mapping, key, Constant(last), label=label)
    if mapping.source:
        journal.remove((mapping, moved), found, mappings.load_of(mapping, key))
    mappings.move(mapping.entries, moved, last)


@model(types.MappingProxyType)
def new_proxy(trace: Trace, mapping: Dict, /) -> Variable:
    return new_object(types.MappingProxyType, **{".mapping": mapping})


# Deques that the traced code made. The real methods do the work, on a deque of values.


register_new(deque, Deque)


@model(deque.__init__)
def initialise_deque(
    trace: Trace, queue: Deque, iterable: Variable | None = None, maxlen: Any = None
) -> None:
    items = iteration.all_items(trace, iterable) if iterable else []
    queue.items = data.run(trace, deque, items, maxlen)


@model_of_each(*methods(deque, "__len__ __getitem__ append appendleft pop popleft clear rotate"))
def apply(method: Any, trace: Trace, queue: Deque, /, *args: Variable) -> Any:
    if method not in (deque.__len__, deque.__getitem__):
        trace.journal.allow_write(queue)
    takes_item = method in (deque.append, deque.appendleft)
    arguments = args if takes_item else [data.to_python(trace, each) for each in args]
    return data.run(trace, method, queue.items, *arguments)


@model_of_each(deque.extend, deque.extendleft)
def extend(method: Any, trace: Trace, queue: Deque, iterable: Variable, /) -> None:
    trace.journal.allow_write(queue)
    for item in list(queue.items) if iterable is queue else iteration.iterate(trace, iterable):
        method(queue.items, [item])  # One by one, since a generator may look at the deque.


@model(deque.__iter__)
def iterate_deque(trace: Trace, queue: Deque, /) -> Variable:
    return values.Iterator(type(iter(deque())), iter(queue.items))
