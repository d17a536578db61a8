"""The members of sets.

The order of a set depends on all that was ever done to it. So the tracer does the same to a real
set of keys, and a new set that outlives the graph is built by the same calls again.
"""

from collections.abc import Hashable
from typing import Any

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply, Item, Known
from minidynamo.tracer import mappings, sequences
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.journal import LENGTH, Call
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Lazy, Set, Variable


def base_of(cls: type) -> Any:
    return frozenset if issubclass(cls, frozenset) else set


def new_set(cls: type, keys: Any, members: dict[Hashable, Variable], maker: Call | None) -> Set:
    made = Set(cls)
    made.keys, made.members, made.base = keys, members, base_of(cls)
    made.history = maker and [maker]
    return made


def as_it_is_now(group: Set) -> Set | None:
    """An argument for a call in the history of another set. None if its order is unknown."""
    if group.history is None or group.source:
        return None if group.history is None else group
    made = Set(group.cls)
    made.keys, made.history = (), list(group.history)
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
        group.keys = group.real if is_plain else base(group.members)
        if not is_plain or group.added:
            group.history = None
        for key, pending in group.added.items():
            insert(group, key, pending)
    return group.keys


def contains(trace: Trace, group: Set, value: Variable) -> bool:
    key = mappings.key_of(trace, value)
    if group.source:
        trace.journal.note_read((group, key))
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


def items_of(trace: Trace, group: Set) -> list[Variable]:
    """The members, in the order in which eager would give them."""
    keys = keys_of(trace, group)
    if group.source and group not in trace.journal.writes:
        return list(group.members.values())
    if len(keys) > 1 and (group.history is None or not all(map(mappings.is_plain_key, keys))):
        raise unsupported("the order of this set, which depends on addresses or on its past,")
    return [group.members[key] for key in keys]


def record(trace: Trace, group: Set, method: Any, *arguments: Variable | None) -> None:
    """Note a change. An argument is None if it is a set whose order is unknown."""
    known = [each for each in arguments if each]
    if group.source and len(known) < len(arguments):
        raise unsupported("changing a set by another, whose order depends on its past,")
    trace.journal.record(group, method, group, *known)
    if group.source or group.history is None or len(known) < len(arguments):
        group.history = None
    else:
        group.history.append(Call(method, tuple(known)))


def own_keys(group: Set) -> set[Hashable]:
    """The keys, for the caller to change."""
    if group.keys is group.real:
        group.keys = set(group.keys)
    return group.keys


def insert(group: Set, key: Hashable, value: Variable) -> None:
    if key not in group.keys:
        mappings.check_addresses(key, group.keys)
        own_keys(group).add(key)
        group.members[key] = value


def add(trace: Trace, group: Set, value: Variable) -> None:
    key = mappings.key_of(trace, value)
    note_change(trace, group, key, value)
    if group.keys is None and mappings.is_plain_key(key):
        group.added.setdefault(key, value)
    else:
        keys_of(trace, group)
        insert(group, key, value)
    record(trace, group, set.add, value)


def discard(trace: Trace, group: Set, value: Variable) -> None:
    key = mappings.key_of(trace, value)
    if contains(trace, group, value):
        note_change(trace, group, key, value)
        edit(trace, group).discard(key)
        record(trace, group, set.discard, value)


def note_change(trace: Trace, group: Set, key: Hashable, value: Variable) -> None:
    """If the trace has asked whether this is a member, the answer must hold until the commit."""
    if group.source:
        was_asked = (group, key) in trace.journal.last_reads
        load = Call(set.__contains__, (group, value)) if was_asked else None
        is_plain = mappings.is_plain_key(key)
        answer = set.__contains__(group.real, key) if is_plain else key in group.members
        trace.journal.overwrite((group, key), Constant(answer), load)


def edit(trace: Trace, group: Set) -> set[Hashable]:
    """The keys, for a caller that may take some away."""
    keys_of(trace, group)
    if group.source and (group, LENGTH) not in trace.journal.premises:
        trace.journal.refuse_finalizer(Lazy(group.real, group.source))
        length = Constant(set.__len__(group.real))
        trace.journal.remove((group, LENGTH), length, Call(set.__len__, (group,)))
    return own_keys(group)
