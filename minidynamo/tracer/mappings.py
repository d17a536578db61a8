"""The entries of dicts.

A real dict is guarded one key at a time, until something needs all of it. That matters because
globals and every object's attributes are dicts too.
"""

import enum
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, cast

import torch

from minidynamo._runtime import MISSING
from minidynamo.guards.checks import Equal, Same, is_present
from minidynamo.guards.sources import Apply, Item, Known, Source
from minidynamo.tracer import numbers, objects, reading, sequences
from minidynamo.tracer.breaks import unsupported
from minidynamo.tracer.journal import DeferredCall
from minidynamo.tracer.kinds import SETS
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NONE,
    Constant,
    Dict,
    Identity,
    Lazy,
    Number,
    Object,
    Set,
    Tuple,
    Variable,
)

HASH_BY_IDENTITY = (object.__hash__, torch.Tensor.__hash__)


def key_of(trace: Trace, value: Variable) -> Hashable:
    """Something that hashes and compares, in the tracer's own dicts, as the real key would."""
    value = reading.read(trace, value)
    hash_function = objects.pinned(trace, value.cls, "__hash__")
    match value:
        case Constant() if isinstance(value.real, enum.Enum) or hash_function is not None:
            return value.real
        case Number():
            return key_of(trace, numbers.specialize(trace, value))
        case Identity():
            return value
        case Tuple() if hash_function is tuple.__hash__ or value.cls is torch.Size:
            return tuple(key_of(trace, item) for item in sequences.items_of(trace, value))
        case Set() if value.cls is frozenset and (keys_of := SETS.find("keys")):
            return frozenset(keys_of(trace, value))
        case Object() if hash_function in HASH_BY_IDENTITY:
            return by_identity(trace, value)
    raise unsupported(f"using a {value.cls.__name__} as a key")


def by_identity(trace: Trace, value: Object) -> Object:
    if value.source is None:
        value.need_original()
        return value
    known = trace.objects.setdefault(id(value.real), value)  # Tuples are only entered here.
    if known is not value and known.source:
        trace.guard(Same(value.source, known.source))
    trace.compared[known] = None
    return known


def is_plain_key(key: Hashable) -> bool:
    """Whether the tracer's key is the real key itself."""
    if type(key) is tuple or type(key) is frozenset:
        return all(map(is_plain_key, key))
    return not isinstance(key, Variable)


def check_addresses(key: Hashable, others: Iterable[Hashable]) -> None:
    """An `Identity` cannot be told from an int that an earlier, real call of `id()` gave."""

    def may_be_address(each: Hashable) -> bool:
        return type(each) is int and each > 1 << 20

    if (type(key) is Identity and any(map(may_be_address, others))) or (
        may_be_address(key) and Identity in map(type, others)
    ):
        raise unsupported("mixing id() with addresses from outside")


def base_of(mapping: Dict) -> Any:
    """The class written in C that keeps the entries in order."""
    return OrderedDict if issubclass(mapping.cls, OrderedDict) else dict


def real_entry(mapping: Dict, key: Hashable) -> tuple[Any, Source] | None:
    """What the real dict has under a key, and the source of that. None if it cannot have any."""
    assert mapping.source
    if is_plain_key(key):
        return dict.get(mapping.real, key, MISSING), Item(mapping.source, Known(key))
    if isinstance(key, Identity) and isinstance(key.of, Object) and key.of.source:
        address = Apply(id, key.of.source)
        return dict.get(mapping.real, id(key.of.real), MISSING), Item(mapping.source, address)
    if not isinstance(key, Object):
        raise unsupported("looking up this kind of key in a dict from outside")
    if key.source is None:
        return None
    return dict.get(mapping.real, key.real, MISSING), Item(mapping.source, key.source)


def lookup(trace: Trace, mapping: Dict, key_value: Variable) -> Variable | None:
    key = key_of(trace, key_value)
    trace.journal.note_read((mapping, key))
    if key in mapping.entries:
        return mapping.entries[key][1]
    check_addresses(key, mapping.entries)
    if mapping.is_complete or key in mapping.absent or not (entry := real_entry(mapping, key)):
        return None
    real, source = entry
    trace.guard(is_present(source, real is not MISSING))
    if real is MISSING:
        mapping.absent.add(key)
        return None
    mapping.entries[key] = key_value, Lazy(real, source)
    return mapping.entries[key][1]


def store(trace: Trace, mapping: Dict, key_value: Variable, value: Variable) -> None:
    key = key_of(trace, key_value)
    check_addresses(key, mapping.entries)
    key_value = mapping.entries.get(key, (key_value,))[0]  # Of equal keys, the first stays.
    function, target = base_of(mapping).__setitem__, cast(Variable, mapping)
    if isinstance(mapping.owner, Constant):  # A class, which must hear of the change.
        function, target = type.__setattr__, mapping.owner
    trace.journal.record(mapping, function, target, key_value, value, label=("store", key))
    if mapping.source:
        note_overwrite(trace, mapping, key, key_value)
    mapping.entries[key] = key_value, value
    mapping.absent.discard(key)


def note_overwrite(trace: Trace, mapping: Dict, key: Hashable, key_value: Variable) -> None:
    place, load = (mapping, key), load_of(mapping, key_value)
    if key in mapping.entries:
        trace.journal.overwrite(place, mapping.entries[key][1], load)
    elif mapping.is_complete or key in mapping.absent:
        trace.journal.overwrite(place, Constant(MISSING), load)
    else:
        entry = (is_plain_key(key) or isinstance(key, Object)) and real_entry(mapping, key)
        trace.journal.overwrite(place, Lazy(*entry) if entry else Constant(MISSING), None)


def load_of(mapping: Dict, key_value: Variable) -> DeferredCall:
    return DeferredCall(dict.get, (mapping, key_value, Constant(MISSING)))


def remove(trace: Trace, mapping: Dict, key_value: Variable) -> Variable | None:
    """Remove a key and return its value, or None if it is not there."""
    found = lookup(trace, mapping, key_value)
    if found:
        key, journal = key_of(trace, key_value), trace.journal
        journal.forget(mapping, ("store", key), ("move", key))
        journal.record(mapping, base_of(mapping).pop, mapping, key_value, NONE, label=("pop", key))
        if mapping.source:
            journal.remove((mapping, key), found, load_of(mapping, key_value))
        if mapping.source and isinstance(key, Object) and key.source:
            journal.refuse_finalizer(Lazy(key.real, key.source), is_key=True)
        del mapping.entries[key]
        mapping.absent.add(key)
    return found


def move(entries: dict[Hashable, Any], key: Hashable, last: bool) -> None:
    if next(reversed(entries) if last else iter(entries)) != key:  # Else a loop over it may go on.
        for each in [key] if last else [other for other in entries if other != key]:
            entries[each] = entries.pop(each)


def entries_of(trace: Trace, mapping: Dict) -> dict[Hashable, tuple[Variable, Variable]]:
    """All entries, in order. For a real dict, this guards all of its keys and their order."""
    if mapping.is_complete:
        return mapping.entries
    assert mapping.source
    base = base_of(mapping)
    sequences.guard_length(trace, mapping, dict.__len__(mapping.real))
    real_keys = tuple(base.__iter__(mapping.real))
    keys: list[Variable] = list(map(Constant, real_keys))
    source = Apply(tuple, Apply(base.__iter__, mapping.source))
    if not all(type(key) in (str, int) for key in real_keys):
        keys = [Lazy(key, Item(source, Known(index))) for index, key in enumerate(real_keys)]
    elif real_keys:
        trace.guard(Equal(source, real_keys))

    entries = {}
    for real_key, key_value in zip(real_keys, keys, strict=True):
        key = key_of(trace, key_value)
        check_addresses(key, (*mapping.entries, *mapping.absent) if type(key) is int else ())
        if key in mapping.entries:
            entries[key] = key_value, mapping.entries[key][1]
        else:
            item = Item(mapping.source, key_value.source or Known(real_key))
            entries[key] = key_value, Lazy(dict.get(mapping.real, real_key), item)
    for (verb, key), write in trace.journal.writes.get(mapping, {}).items():
        if verb == "store":
            entries.setdefault(key, mapping.entries[key])
        elif verb == "pop":
            entries.pop(key, None)
        else:
            move(entries, key, last=write.arguments[-1].real)  # type: ignore[attr-defined]
    mapping.entries, mapping.is_complete = entries, True
    return entries


def length_of(trace: Trace, mapping: Dict) -> int:
    if mapping.is_complete or mapping in trace.journal.writes:
        return len(entries_of(trace, mapping))
    sequences.guard_length(trace, mapping, dict.__len__(mapping.real))
    return dict.__len__(mapping.real)


def is_plain(trace: Trace, mapping: Variable) -> bool:
    """Whether C code would read its entries directly, rather than through `keys()` and `[]`."""
    if not isinstance(mapping, Dict):
        return False
    base = base_of(mapping)
    return mapping.cls is base or (
        base is dict and objects.class_constant(trace, mapping.cls, "__iter__") is dict.__iter__
    )
