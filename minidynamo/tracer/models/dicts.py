"""Dicts and their views: the few methods from which the polyfills build all the others."""

import collections
import gc
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from minidynamo.guards.sources import Proxied
from minidynamo.tracer import calls, exceptions, mappings, reading
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NONE,
    Dict,
    Iterator,
    Lazy,
    Object,
    Variable,
    new_object,
    new_tuple,
)

DICTS = (dict, collections.OrderedDict)
PARTS: dict[str, Any] = {"keys": itemgetter(0), "values": itemgetter(1), "items": new_tuple}

model(*methods(DICTS, "__setitem__"))(mappings.store)
model(dict.__len__)(mappings.length_of)


@model(dict.__getitem__)
def get_item(trace: Trace, mapping: Dict, key: Variable, /) -> Variable:
    found = mappings.lookup(trace, mapping, key) or calls.try_special(
        trace, mapping, "__missing__", key
    )
    if found is None:
        raise exceptions.error(trace, KeyError, key)
    return found


@model(dict.get)
def get(trace: Trace, mapping: Dict, key: Variable, default: Variable = NONE, /) -> Variable:
    return mappings.lookup(trace, mapping, key) or default


@model(dict.__contains__)
def contains(trace: Trace, mapping: Dict, key: Variable, /) -> bool:
    return mappings.lookup(trace, mapping, key) is not None


def underlying(trace: Trace, view: Object, /) -> Any:
    """The mapping behind a view or a read-only proxy."""
    if ".mapping" not in view.fields:
        assert view.source
        view.fields[".mapping"] = Lazy(gc.get_referents(view.real)[0], Proxied(view.source))
    return view.fields[".mapping"]


def register_iteration(example: Any, part: str, direction: Callable[[Any], Any]) -> None:
    @model(*methods(type(example), f"__{direction.__name__}__"))
    def iterate(trace: Trace, owner: Object, /) -> Variable:
        mapping = owner if isinstance(owner, Dict) else underlying(trace, owner)
        entries = mappings.entries_of(trace, reading.read(trace, mapping))
        return Iterator(type(direction(example)), map(PARTS[part], direction(entries.values())))


def register_view(cls: type, part: str) -> None:
    example = getattr(cls(), part)()
    register_iteration(example, part, iter)
    register_iteration(example, part, reversed)

    @model(*methods(cls, part))
    def view(trace: Trace, mapping: Dict, /) -> Variable:
        return new_object(type(example), **{".mapping": mapping})


for _cls in DICTS:
    register_iteration(_cls(), "keys", iter)
    register_iteration(_cls(), "keys", reversed)
    for _part in PARTS:
        register_view(_cls, _part)
