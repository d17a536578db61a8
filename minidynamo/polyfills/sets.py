"""Sets. The real methods do the work, on a real set of keys.

The order of a set depends on all that was ever done to it. So the tracer does the same to its set
of keys, and a new set that outlives the graph is built by the same calls again.
"""

from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply, Item, Known
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tracer import (
    data,
    exceptions,
    iteration,
    mappings,
    objects,
    reading,
    sequences,
    values,
)
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.journal import LENGTH, DeferredCall
from minidynamo.tracer.kinds import SETS
from minidynamo.tracer.models.classes import new_instance
from minidynamo.tracer.registry import methods, model, model_of_each
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Dict, Lazy, List, Set, Variable, new_list

BASES = (set, frozenset)
QUESTIONS = """union intersection difference symmetric_difference issubset issuperset isdisjoint
    copy __len__ __or__ __and__ __sub__ __xor__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__"""
UPDATES = """intersection_update difference_update symmetric_difference_update clear
    __ior__ __iand__ __isub__ __ixor__"""
DRAINING = ("union", "difference", "symmetric_difference", "symmetric_difference_update")
INTERSECTING = ("intersection", "intersection_update", "__and__", "__iand__")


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


# Methods


@model(*methods(BASES, "__iter__"))
def iterate(trace: Trace, group: Set, /) -> Variable:
    items, changes = items_of(trace, group), group.changes

    def walk() -> Iterator[Variable]:
        for item in [*items, None]:
            if group.changes != changes:
                raise unsupported("changing a set during iteration")
            if item:
                yield item

    return values.Iterator(type(iter(set())), walk())


@model(set.remove)
def remove(trace: Trace, group: Set, item: Variable, /) -> None:
    if not contains(trace, group, item):
        raise exceptions.error(trace, KeyError, item)
    discard(trace, group, item)


@model(set.__new__)
def new_empty_set(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
    maker = DeferredCall(set.__new__, (Constant(cls),))
    return new_instance(set, new_set(cls, set(), {}, maker))


@model(frozenset.__new__)
def new_frozenset(trace: Trace, cls: type, items: Variable | None = None, /) -> Variable:
    if items and cls is frozenset and reading.type_of(trace, items) is frozenset:
        return items
    members: dict[Hashable, Variable] = {}
    keys, argument = operand(trace, items or new_list(), members)
    maker = DeferredCall(frozenset.__new__, (Constant(cls), argument)) if argument else None
    return new_instance(frozenset, new_set(cls, frozenset(keys), members, maker))


@model(set.__init__)
def initialise(trace: Trace, group: Set, iterable: Variable | None = None, /) -> None:
    if group.source or group.keys:
        change(trace, set.clear, group, ())
    if iterable:
        update(trace, group, iterable)


@model(set.update)
def update(trace: Trace, group: Set, /, *others: Variable) -> None:
    for other in others:
        other = reading.read(trace, other)
        if isinstance(other, Set) or other.cls is dict:  # CPython makes room for these at once.
            change(trace, set.update, group, (other,))
        else:
            for item in iteration.iterate(trace, other):
                add(trace, group, item)


def operand(
    trace: Trace, iterable: Variable, members: dict[Hashable, Variable]
) -> tuple[Any, Variable | None]:
    """The keys of an iterable, in the kind of container from which CPython would fill a set, and
    the same as an argument for the journal. Its items are added to `members`."""
    iterable = reading.read(trace, iterable)
    if isinstance(iterable, Set):
        keys = keys_of(trace, iterable)
        members.update({key: iterable.members[key] for key in keys if key not in members})
        return keys, as_it_is_now(iterable)
    pairs = [(mappings.key_of(trace, x), x) for x in iteration.all_items(trace, iterable)]
    for key, member in pairs:
        members.setdefault(key, member)
    if iterable.cls is not dict:
        return [key for key, _ in pairs], new_list(member for _, member in pairs)
    copy: Dict = values.new_dict()
    copy.entries = {key: (member, NONE) for key, member in pairs}
    return dict(pairs), copy


def is_lazy(trace: Trace, iterable: Variable) -> bool:
    """Whether the program could tell how many items were taken from it, and when."""
    iterable = reading.read(trace, iterable)
    is_builtin = objects.is_immutable(iterable.cls) and not hasattr(iterable.cls, "__next__")
    return not (is_builtin or isinstance(iterable, Set))


def run(trace: Trace, method: Any, group: Set, keys: Any, others: Any) -> tuple[Any, Any, Any]:
    """What the real method gives, a value for each key that it may hold, and its arguments."""
    if method.__name__ not in DRAINING and any(is_lazy(trace, each) for each in others):
        raise unsupported(f"{method.__name__}() of an iterator, of which it may take only a part,")
    members = {key: group.members[key] for key in keys}
    operands = [operand(trace, other, members) for other in others]
    if method.__name__ in INTERSECTING:
        plain = [*filter(mappings.is_plain_key, chain(keys, *(each for each, _ in operands)))]
        if len({*map(repr, plain)}) != len({*plain}):
            raise unsupported("choosing between equal members, such as 1 and 1.0,")
    try:
        result = method(keys, *(each for each, _ in operands))
    except TypeError as error:
        raise Unsupported(Break.RAISES, str(error)) from None
    return result, members, [argument for _, argument in operands]


def ask(trace: Trace, method: Any, group: Set, others: tuple[Variable, ...]) -> Any:
    result, members, arguments = run(trace, method, group, keys_of(trace, group), others)
    if not isinstance(result, BASES):
        return result
    if method is frozenset.copy and group.cls is frozenset:
        return group
    arguments.insert(0, as_it_is_now(group))
    maker = DeferredCall(method, tuple(arguments)) if all(arguments) else None
    return new_set(type(result), result, members, as_a_constant(result) or maker)


def as_a_constant(made: Any) -> DeferredCall | None:
    """Spare a set of constants its history, if a copy has the same order and the same table."""
    template = made.copy()
    is_plain = all(type(key) in (int, str) for key in made)
    if is_plain and list(template) == list(made) and template.__sizeof__() == made.__sizeof__():
        return DeferredCall(type(made).copy, (Constant(template),))
    return None


def change(trace: Trace, method: Any, group: Set, others: tuple[Variable, ...]) -> Any:
    result, group.members, arguments = run(trace, method, group, edit(trace, group), others)
    record(trace, group, method, *arguments)
    return None if result is None else group


def as_it_is_now(group: Set) -> Set | None:
    """An argument for a call in the history of another set. None if its order is unknown."""
    if group.history is None or group.source:
        return None if group.history is None else group
    made = Set(group.cls)
    made.keys, made.history = (), list(group.history)
    return made


@model(*methods(BASES, "__contains__"))
def contains(trace: Trace, group: Set, value: Variable, /) -> bool:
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


def record(trace: Trace, group: Set, method: Any, *arguments: Variable | None) -> None:
    """Note a change. An argument is None if it is a set whose order is unknown."""
    known = [each for each in arguments if each]
    if group.source and len(known) < len(arguments):
        raise unsupported("changing a set by another, whose order depends on its past,")
    trace.journal.record(group, method, group, *known)
    group.changes += 1
    if group.source or group.history is None or len(known) < len(arguments):
        group.history = None
    else:
        group.history.append(DeferredCall(method, tuple(known)))


@model(set.add)
def add(trace: Trace, group: Set, value: Variable, /) -> None:
    key = mappings.key_of(trace, value)
    note_change(trace, group, key, value)
    if group.keys is None and mappings.is_plain_key(key):
        group.added.setdefault(key, value)
    else:
        keys_of(trace, group)
        insert(group, key, value)
    record(trace, group, set.add, value)


@model(set.discard)
def discard(trace: Trace, group: Set, value: Variable, /) -> None:
    key = mappings.key_of(trace, value)
    if contains(trace, group, value):
        note_change(trace, group, key, value)
        edit(trace, group).discard(key)
        record(trace, group, set.discard, value)


def note_change(trace: Trace, group: Set, key: Hashable, value: Variable) -> None:
    """If the trace has asked whether this is a member, the answer must hold until the commit."""
    if group.source:
        was_asked = (group, key) in trace.journal.reads
        load = DeferredCall(set.__contains__, (group, value)) if was_asked else None
        is_plain = mappings.is_plain_key(key)
        answer = set.__contains__(group.real, key) if is_plain else key in group.members
        trace.journal.overwrite((group, key), Constant(answer), load)


def edit(trace: Trace, group: Set) -> set[Hashable]:
    """The keys, for a caller that may take some away."""
    keys_of(trace, group)
    if group.source and (group, LENGTH) not in trace.journal.premises:
        trace.journal.refuse_finalizer(Lazy(group.real, group.source))
        length = Constant(set.__len__(group.real))
        trace.journal.remove((group, LENGTH), length, DeferredCall(set.__len__, (group,)))
    return own_keys(group)


@model_of_each(*methods(BASES, QUESTIONS), *methods(set, UPDATES))
def apply(method: Any, trace: Trace, group: Set, /, *others: Variable) -> Any:
    is_operator = method.__name__.startswith("__")
    if is_operator and not all(isinstance(reading.read(trace, x), Set) for x in others):
        return values.NOT_IMPLEMENTED
    return (change if method.__name__ in UPDATES.split() else ask)(trace, method, group, others)


@opcode
def build_set(frame: Frame, count: int) -> None:
    """items -- set"""
    frame.push(frame.apply(set, new_list(frame.pop_many(count))))


@opcode
def set_add(frame: Frame, depth: int) -> None:
    """set, ..., item -- set, ..."""
    add(frame.trace, frame.peek(depth + 1), frame.pop())


@opcode
def set_update(frame: Frame, depth: int) -> None:
    """set, ..., iterable -- set, ..."""
    frame.apply(set.update, frame.peek(depth + 1), frame.pop())


# After the graph


def rebuild(builder: Builder, value: Set) -> str:
    """By the calls that the traced code made, since its order depends on them."""
    if value.history is None:
        raise builder.trace.outlives(value)
    maker, *changes = value.history
    try:
        operands = ", ".join(source_of(builder, each) for each in maker.arguments)
    except RecursionError:  # It comes of a long line of other sets.
        raise builder.trace.outlives(value) from None
    made = f"{builder.function(maker.function)}({operands})"
    name = builder.names[id(value)] = builder.assign(f"new_{value.cls.__name__}", made)
    for change in changes:
        operands = ", ".join([name, *(source_of(builder, each) for each in change.arguments)])
        builder.lines.append(f"{builder.function(change.function)}({operands})")
    return name


def source_of(builder: Builder, value: Variable) -> str:
    """A list or dict among the arguments of a set's method is its own, and is needed full."""
    if isinstance(value, List) and value.cls is list:
        return f"[{builder.join(value.items)}]"
    if isinstance(value, Dict) and value.cls is dict:
        keys = builder.join(key for key, _ in value.entries.values())
        return f"{builder.helper(dict)}.fromkeys([{keys}])"
    return builder.build(value)


SETS.update(items=items_of, keys=keys_of, makes=from_python, rebuilds=rebuild)
