"""The members of sets.

The order of a set depends on all that was ever done to it. So the tracer does the same to a real
set of keys, and a new set that outlives the graph is built by the same calls again.
"""

from collections.abc import Hashable
from typing import Any

from minidynamo.guards.sources import Apply, Item, Known
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tracer import data, mappings, sequences
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.journal import DeferredCall
from minidynamo.tracer.kinds import SETS
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Dict, Lazy, List, Set, Variable


def base_of(cls: type) -> Any:
    return frozenset if issubclass(cls, frozenset) else set


def new_set(
    cls: type, keys: Any, members: dict[Hashable, Variable], maker: DeferredCall | None
) -> Set:
    made = Set(cls)
    made.keys, made.members, made.base = keys, members, base_of(cls)
    made.history = maker and [maker]
    return made


def from_python(real: Any) -> Set:
    maker = DeferredCall(frozenset, (Constant(real),)) if type(real) is frozenset else None
    return new_set(type(real), real, {key: data.from_python(key) for key in real}, maker)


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


def items_of(trace: Trace, group: Set) -> list[Variable]:
    """The members, in the order in which eager would give them."""
    keys = keys_of(trace, group)
    if group.source and group not in trace.journal.writes:
        return list(group.members.values())
    if len(keys) > 1 and (group.history is None or not all(map(mappings.is_plain_key, keys))):
        raise unsupported("the order of this set, which depends on addresses or on its past,")
    return [group.members[key] for key in keys]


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


def rebuild(builder: Builder, value: Set) -> str:
    """By the calls that the traced code made, since its order depends on them."""
    if value.history is None:
        raise builder.trace.outlives(value)
    maker, *changes = value.history
    try:
        operands = ", ".join(operand(builder, each) for each in maker.arguments)
    except RecursionError:  # It comes of a long line of other sets.
        raise builder.trace.outlives(value) from None
    made = f"{builder.function(maker.function)}({operands})"
    name = builder.names[id(value)] = builder.assign(f"new_{value.cls.__name__}", made)
    for change in changes:
        operands = ", ".join([name, *(operand(builder, each) for each in change.arguments)])
        builder.lines.append(f"{builder.function(change.function)}({operands})")
    return name


def operand(builder: Builder, value: Variable) -> str:
    """A list or dict among the arguments of a set's method is its own, and is needed full."""
    if isinstance(value, List) and value.cls is list:
        return f"[{builder.join(value.items)}]"
    if isinstance(value, Dict) and value.cls is dict:
        keys = builder.join(key for key, _ in value.entries.values())
        return f"{builder.helper(dict)}.fromkeys([{keys}])"
    return builder.build(value)


SETS.update(items=items_of, keys=keys_of, makes=from_python, rebuilds=rebuild)
