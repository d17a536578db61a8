"""The members of sets."""

from collections.abc import Hashable
from typing import Any

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply, Item, Known
from minidynamo.tracer import mappings, sequences
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Lazy, Set, Value


def base_of(cls: type) -> Any:
    return frozenset if issubclass(cls, frozenset) else set


def new_set(cls: type, keys: Any, members: dict[Hashable, Value]) -> Set:
    made = Set(cls)
    made.keys, made.members, made.base = keys, members, base_of(cls)
    return made


def keys_of(trace: Trace, group: Set) -> Any:
    if group.keys is None:
        assert group.source
        base = base_of(group.cls)
        sequences.guard_length(trace, group, base.__len__(group.real))
        source = Apply(tuple, Apply(base.__iter__, group.source))
        for index, real in enumerate(base.__iter__(group.real)):
            member = Lazy(real, Item(source, Known(index)))
            group.members[mappings.key_of(trace, member)] = member
        is_plain = group.cls is base and all(map(mappings.is_plain_key, group.members))
        group.keys = base.copy(group.real) if is_plain else base(group.members)
        for pending in group.added.values():
            add(trace, group, pending)
    return group.keys


def contains(trace: Trace, group: Set, value: Value) -> bool:
    key = mappings.key_of(trace, value)
    if group.keys is not None or not mappings.is_plain_key(key):
        mappings.check_addresses(key, keys_of(trace, group))
        return key in group.keys
    if key in group.added:
        return True
    assert group.source
    test = base_of(group.cls).__contains__
    answer: bool = test(group.real, key)
    trace.guard(is_exactly(Apply(test, group.source, Known(key)), answer))
    return answer


def items_of(trace: Trace, group: Set) -> list[Value]:
    """The members, in the order in which eager would give them."""
    keys = keys_of(trace, group)
    if group.source and not group.is_rewritten:
        return list(group.members.values())
    if len(keys) > 1 and (group.source or not all(map(mappings.is_plain_key, keys))):
        raise unsupported("the order of this set, which depends on addresses or on its past,")
    return [group.members[key] for key in keys]


def edit(trace: Trace, group: Set) -> Any:
    """The keys, for the caller to change."""
    trace.note_write(group)
    group.is_rewritten = True
    return keys_of(trace, group)


def add(trace: Trace, group: Set, value: Value) -> None:
    key = mappings.key_of(trace, value)
    if group.keys is None and mappings.is_plain_key(key):
        trace.note_write(group)
        group.added.setdefault(key, value)
        return
    keys = edit(trace, group)
    if key not in keys:
        mappings.check_addresses(key, keys)
        keys.add(key)
        group.members[key] = value
