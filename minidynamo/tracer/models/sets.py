"""Sets. The real methods do the work, on a real set of keys."""

from collections.abc import Hashable
from typing import Any

from minidynamo.tracer import exceptions, iteration, mappings, reading, sets
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NOT_IMPLEMENTED, Iterator, Set, Value

SETS = (set, frozenset)
QUESTIONS = """union intersection difference symmetric_difference issubset issuperset isdisjoint
    copy __len__ __or__ __and__ __sub__ __xor__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"""
UPDATES = """__init__ update intersection_update difference_update symmetric_difference_update clear
    __ior__ __iand__ __isub__ __ixor__"""

model(*methods(SETS, "__contains__"))(sets.contains)
model(set.add)(sets.add)


@model(*methods(SETS, "__iter__"))
def iterate(trace: Trace, group: Set, /) -> Value:
    items = sets.items_of(trace, group)
    in_step = zip(group.keys, items, strict=False)  # Walking the keys too notices a change.
    return Iterator(type(iter(set())), iteration.unchanging(item for _, item in in_step))


@model(set.discard)
def discard(trace: Trace, group: Set, item: Value, /) -> None:
    sets.edit(trace, group).discard(mappings.key_of(trace, item))


@model(set.remove)
def remove(trace: Trace, group: Set, item: Value, /) -> None:
    if not sets.contains(trace, group, item):
        raise exceptions.error(trace, KeyError, item)
    discard(trace, group, item)


def keys_in(trace: Trace, iterable: Value, members: dict[Hashable, Value]) -> Any:
    """The keys of an iterable, in the kind of container from which CPython would fill a set."""
    iterable = reading.read(trace, iterable)
    if isinstance(iterable, Set):
        keys = sets.keys_of(trace, iterable)
        pairs = [(key, iterable.members[key]) for key in keys]
    else:
        pairs = [(mappings.key_of(trace, x), x) for x in iteration.all_items(trace, iterable)]
        keys = dict(pairs) if iterable.cls is dict else [key for key, _ in pairs]
    for key, member in pairs:
        members.setdefault(key, member)
    return keys


def register(method: Any, is_update: bool) -> None:
    is_operator = method.__name__.startswith("__") and method.__name__ != "__init__"

    @model(method)
    def apply(trace: Trace, group: Set, /, *others: Value) -> Any:
        if is_operator and not all(isinstance(reading.read(trace, x), Set) for x in others):
            return NOT_IMPLEMENTED
        own = sets.edit(trace, group) if is_update else sets.keys_of(trace, group)
        members = {key: group.members[key] for key in own}
        arguments = [keys_in(trace, other, members) for other in others]
        try:
            result = method(own, *arguments)
        except TypeError as error:
            raise Unsupported(Break.RAISES, str(error)) from None
        if method is frozenset.copy and group.cls is frozenset:
            return group
        if is_update:
            group.members = members
            return None if result is None else group
        return sets.new_set(type(result), result, members) if isinstance(result, SETS) else result


for _method in methods(SETS, QUESTIONS):
    register(_method, is_update=False)
for _method in methods(set, UPDATES):
    register(_method, is_update=True)
