"""Dicts: the few methods that the language needs. The polyfills build the others from them."""

import collections

from minidynamo.tracer import calls, exceptions, iteration, mappings
from minidynamo.tracer.registry import methods, model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Dict, Iterator, Variable

DICTS = (dict, collections.OrderedDict)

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


@model(dict.__iter__)
def iterate(trace: Trace, mapping: Dict, /) -> Variable:
    keys = (key for key, _ in mappings.entries_of(trace, mapping).values())
    return Iterator(type(iter({})), iteration.unchanging(keys))
