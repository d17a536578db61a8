"""The views of dicts, and read-only proxies."""

import collections
import gc
import types
from collections.abc import Callable
from typing import Any

from minidynamo.guards.sources import Proxied
from minidynamo.polyfills import primitives
from minidynamo.tracer import (
    iteration,
    mappings,
    reading,
)
from minidynamo.tracer.models.dicts import DICTS
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Dict,
    Iterator,
    Lazy,
    Object,
    Variable,
    new_object,
    new_tuple,
)


@model(primitives.underlying)
def underlying(trace: Trace, view: Object, /) -> Any:
    """The mapping behind a view or a read-only proxy."""
    if ".mapping" not in view.fields:
        assert view.source
        view.fields[".mapping"] = Lazy(gc.get_referents(view.real)[0], Proxied(view.source))
    return view.fields[".mapping"]


@model(types.MappingProxyType)
def new_proxy(trace: Trace, mapping: Dict, /) -> Variable:
    return new_object(types.MappingProxyType, **{".mapping": mapping})


def register_iteration(example: Any, part: str, direction: Callable[[Any], Any]) -> None:
    @model(*methods(type(example), f"__{direction.__name__}__"))
    def iterate(trace: Trace, owner: Object, /) -> Variable:
        mapping = owner if isinstance(owner, Dict) else underlying(trace, owner)
        entries = mappings.entries_of(trace, reading.read(trace, mapping))
        pairs = direction(entries.values())
        items = (new_tuple(pair) if part == "items" else pair[part == "values"] for pair in pairs)
        return Iterator(type(direction(example)), iteration.unchanging(items))


def register_view(cls: type, part: str) -> None:
    example = getattr(cls(), part)()
    register_iteration(example, part, iter)
    register_iteration(example, part, reversed)

    @model(*methods(cls, part))
    def view(trace: Trace, mapping: Dict, /) -> Variable:
        return new_object(type(example), **{".mapping": mapping})


register_iteration(collections.OrderedDict(), "keys", iter)
for _cls in DICTS:
    register_iteration(_cls(), "keys", reversed)
    for _part in ("keys", "values", "items"):
        register_view(_cls, _part)
