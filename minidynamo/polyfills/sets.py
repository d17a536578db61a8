"""Sets, and the operators of `dict.keys()`. The real methods do the work, on a real set of keys.

The order of a set depends on all that was ever done to it. So the tracer does the same to its set
of keys, and a new set that outlives the graph is built by the same calls again, its *history*.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain
from typing import Any

from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Apply, Item, Known
from minidynamo.polyfills.containers import ITEMS, KEYS
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tracer import data, exceptions, iteration, mappings, objects, reading, values
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.journal import LENGTH, DeferredCall
from minidynamo.tracer.kinds import SETS
from minidynamo.tracer.models.classes import new_instance
from minidynamo.tracer.models.dicts import underlying
from minidynamo.tracer.registry import methods, model, model_of_each
from minidynamo.tracer.sequences import guard_length
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Lazy, Object, Set, Variable, new_list, new_tuple

BASES = (set, frozenset)
COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"
QUESTIONS = """union intersection difference symmetric_difference issubset issuperset isdisjoint
    copy __len__ __or__ __and__ __sub__ __xor__"""
UPDATES = """intersection_update difference_update symmetric_difference_update clear
    __ior__ __iand__ __isub__ __ixor__"""
INTERSECTING = ("intersection", "intersection_update", "__and__", "__iand__")
ITEM_BY_ITEM = (*INTERSECTING, "difference_update", "issubset", "issuperset", "isdisjoint")

Members = dict[Hashable, Variable]


def base_of(cls: type) -> Any:
    return frozenset if issubclass(cls, frozenset) else set


def new_set(cls: type, keys: Any, members: Members, history: list[DeferredCall] | None) -> Set:
    made = Set(cls)
    made.keys, made.members, made.history, made.base = keys, members, history, base_of(cls)
    return made


def from_python(real: Any) -> Set:
    history = [DeferredCall(frozenset, (Constant(real),))] if type(real) is frozenset else None
    return new_set(type(real), real, {key: data.from_python(key) for key in real}, history)


def keys_of(trace: Trace, group: Set) -> Any:
    if group.keys is None:
        assert group.source
        base = base_of(group.cls)
        guard_length(trace, group, base.__len__(group.real))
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


# One member at a time. Asking about a set from outside, or adding to it, needs none of the others.


@model(*methods(BASES, "__contains__"))
def contains(trace: Trace, group: Set, value: Variable, /) -> bool:
    key = mappings.key_of(trace, value)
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


@model(set.remove)
def remove(trace: Trace, group: Set, item: Variable, /) -> None:
    if not contains(trace, group, item):
        raise exceptions.error(trace, KeyError, item)
    discard(trace, group, item)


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


# Whole sets


@model(set.__new__)
def new_empty_set(trace: Trace, cls: type, /, *args: Variable, **kwargs: Variable) -> Variable:
    return new_instance(set, new_set(cls, set(), {}, [DeferredCall(set.__new__, (Constant(cls),))]))


@model(frozenset.__new__)
def new_frozenset(trace: Trace, cls: type, items: Variable | None = None, /) -> Variable:
    if items and cls is frozenset and reading.type_of(trace, items) is frozenset:
        return items
    keys, members, (argument,) = run(trace, frozenset, items or new_list())
    history = [DeferredCall(frozenset.__new__, (Constant(cls), argument))] if argument else None
    return new_instance(frozenset, new_set(cls, keys, members, history))


@model(set.__init__)
def initialise(trace: Trace, group: Set, iterable: Variable | None = None, /) -> None:
    if group.source or group.keys:
        change(trace, set.clear, group)
    if iterable:
        update(trace, group, iterable)


@model(set.update)
def update(trace: Trace, group: Set, /, *others: Variable) -> None:
    for other in others:
        other = reading.read(trace, other)
        if isinstance(other, Set) or other.cls is dict:  # CPython makes room for these at once.
            change(trace, set.update, group, other)
        else:
            for item in iteration.iterate(trace, other):
                add(trace, group, item)


@model_of_each(*methods(BASES, f"{QUESTIONS} {COMPARISONS}"), *methods(set, UPDATES))
def apply(method: Any, trace: Trace, group: Set, /, *others: Variable) -> Any:
    name, classes = method.__name__, [reading.type_of(trace, each) for each in others]
    if name.startswith("__") and not all(issubclass(cls, BASES) for cls in classes):
        return NotImplemented
    iteration.natively(method, method.__objclass__(), *[set()] * len(others))  # It counts them.
    if name in ITEM_BY_ITEM and any(map(is_lazy, classes)):
        raise unsupported(f"{name}() of an iterator, of which it may take only a part,")
    if method is frozenset.copy and group.cls is frozenset:
        return group
    return (change if name in UPDATES.split() else ask)(trace, method, group, *others)


def is_lazy(cls: type) -> bool:
    """Whether the program could tell how many items were taken from one, and when."""
    is_builtin = objects.is_immutable(cls) and not hasattr(cls, "__next__")
    return not (is_builtin or issubclass(cls, BASES))


@model_of_each(*methods(KEYS, f"__or__ __sub__ __rsub__ __xor__ {COMPARISONS}"))
def apply_to_keys(method: Any, trace: Trace, view: Object, other: Variable, /) -> Any:
    cls = reading.type_of(trace, other)
    if method.__name__ in COMPARISONS.split():
        if not issubclass(cls, (*BASES, KEYS, ITEMS)):
            return NotImplemented
        if issubclass(cls, ITEMS) or not objects.is_immutable(cls):
            raise unsupported(f"comparing a dict's keys with a {cls.__name__}")
    return ask(trace, method, view, other)


def ask(trace: Trace, method: Any, *given: Variable) -> Any:
    result, members, arguments = run(trace, method, *given)
    if not isinstance(result, BASES):
        return result
    first, *others = arguments
    if is_like_its_copy(result):  # So it needs no history, however long that is.
        history: Any = [DeferredCall(type(result).copy, (Constant(result.copy()),))]
    elif not all(arguments):
        history = None
    elif first.source:
        history = [DeferredCall(method, arguments)]
    else:
        history = [*first.history, DeferredCall(method, tuple(others))]
    return new_set(type(result), result, members, history)


def is_like_its_copy(keys: Any) -> bool:
    """Whether these are constants, and a copy has the same order and the same table."""
    copy, is_plain = keys.copy(), all(type(key) in (int, str) for key in keys)
    return is_plain and list(copy) == list(keys) and copy.__sizeof__() == keys.__sizeof__()


def change(trace: Trace, method: Any, group: Set, *others: Variable) -> Any:
    edit(trace, group)
    result, group.members, (_, *arguments) = run(trace, method, group, *others)
    record(trace, group, method, *arguments)
    return None if result is None else group


def run(trace: Trace, method: Any, *given: Variable) -> tuple[Any, Members, tuple[Any, ...]]:
    """What the real method gives, a variable for each key that it may hold, and its arguments."""
    members: Members = {}
    reals, arguments = zip(*[operand(trace, each, members) for each in given], strict=True)
    if method.__name__ in INTERSECTING:
        plain = [*filter(mappings.is_plain_key, chain(*reals))]
        if len({*map(repr, plain)}) != len({*plain}):
            raise unsupported("choosing between equal members, such as 1 and 1.0,")
    return iteration.natively(method, *reals), members, arguments


def operand(trace: Trace, iterable: Variable, members: Members) -> tuple[Any, Variable | None]:
    """The keys of an iterable, in the kind of container from which CPython would fill a set, and
    the same as an argument in a history, if their order is known. Its items go into `members`."""
    iterable = reading.read(trace, iterable)
    if isinstance(iterable, Set):
        keys = keys_of(trace, iterable)
        members.update({key: iterable.members[key] for key in keys if key not in members})
        if iterable.history is None:
            return keys, None
        return keys, iterable if iterable.source else snapshot(*iterable.history)
    items = iteration.all_items(trace, iterable)
    keys = [mappings.key_of(trace, item) for item in items]
    for key, item in zip(keys, items, strict=True):
        members.setdefault(key, item)
    if iterable.cls is dict:
        return dict.fromkeys(keys), snapshot(DeferredCall(dict.fromkeys, (new_tuple(items),)))
    if not issubclass(iterable.cls, KEYS):
        return keys, new_tuple(items)
    kind: Any = dict if reading.type_of(trace, underlying(trace, iterable)) is dict else OrderedDict
    history = DeferredCall(kind.fromkeys, (new_tuple(items),)), DeferredCall(kind.keys, ())
    return kind.fromkeys(keys).keys(), snapshot(*history)


def snapshot(*history: DeferredCall) -> Set:
    """What these calls make, even a dict. It is only ever rebuilt, as another call's argument."""
    return new_set(set, (), {}, list(history))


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


def rebuild(builder: Builder, value: Set) -> str:
    """The first call of the history makes a set. Each later one changes it, or makes the next."""
    if value.history is None:
        raise builder.trace.outlives(value)
    maker, *steps = value.history
    try:
        made = builder.assign(
            f"new_{value.cls.__name__}", builder.call(maker.function, *maker.arguments)
        )
        builder.names[id(value)] = made
        for method, arguments in steps:
            call = builder.call(method, value, *arguments)
            is_update = method.__name__ in ("add", "discard", "update", *UPDATES.split())
            builder.lines.append(call if is_update else f"{made} = {call}")
    except RecursionError:  # It comes of a long line of other sets.
        raise builder.trace.outlives(value) from None
    return made


SETS.update(items=items_of, keys=keys_of, makes=from_python, rebuilds=rebuild)
