"""The methods of containers that search, compare or copy their items, and so may run any code."""

from collections import OrderedDict, _count_elements, defaultdict  # type: ignore[attr-defined]
from copyreg import __newobj__  # type: ignore[attr-defined]
from math import prod
from types import MappingProxyType, SimpleNamespace
from typing import Any

from torch import Size

from minidynamo.polyfills.primitives import Absent, fold, give_up, same, underlying
from minidynamo.tracer.registry import methods, polyfill

SEQUENCES = (list, tuple)
DICTS = (dict, OrderedDict)
KEYS, VALUES, ITEMS = (type(getattr({}, part)()) for part in ("keys", "values", "items"))


@polyfill(list.copy)
def stored(sequence: Any, /) -> list[Any]:
    """The items as C sees them, whatever a subclass overrides."""
    return list(list.__iter__(sequence) if isinstance(sequence, list) else tuple.__iter__(sequence))


# Lists and tuples


@polyfill(*methods(SEQUENCES, "index"))
def index(self: Any, wanted: Any, /) -> int:
    for position, item in enumerate(stored(self)):
        if same(item, wanted):
            return position
    return fold(type(self).index, self, wanted)  # For its error.


@polyfill(*methods(SEQUENCES, "count"))
def count(self: Any, wanted: Any, /) -> int:
    return len([item for item in stored(self) if same(item, wanted)])


@polyfill(list.remove)
def remove(self: Any, wanted: Any, /) -> None:
    for position, item in enumerate(stored(self)):
        if same(item, wanted):
            return list.__delitem__(self, position)
    give_up("removing what is not in the list")


@polyfill(list.__imul__)
def repeat_in_place(self: Any, times: int, /) -> Any:
    list.__setitem__(self, slice(None), stored(self) * times)
    return self


@polyfill(list.sort)
def sort(self: Any, /, *, key: Any = None, reverse: bool = False) -> None:
    items = stored(self)
    list.clear(self)  # So it looks to a key or a comparison in eager too.
    try:
        items = sorted(items, key=key, reverse=reverse)
    except BaseException:
        give_up("a sort that fails, which leaves the list half sorted,")
    if list.__len__(self):
        give_up("changing a list while it is sorted")
    list.extend(self, items)


polyfill(Size.__repr__)(lambda self: f"torch.Size({list(self)})")
polyfill(Size.numel)(lambda self: prod(self))


# Dicts. `dict`'s own methods ignore what a subclass overrides; OrderedDict's respect it.


def pairs_of(source: Any) -> Any:
    if type(source) is dict:
        return source.items()
    return [(key, source[key]) for key in source.keys()] if hasattr(source, "keys") else source  # noqa: SIM118


@polyfill(dict.update, dict.__init__)
def update(self: Any, source: Any = (), /, **named: Any) -> None:
    if isinstance(source, dict) and type(source).__iter__ is dict.__iter__:
        source = dict.items(source)
    for key, value in pairs_of(source):
        dict.__setitem__(self, key, value)
    for key, value in named.items():
        dict.__setitem__(self, key, value)


@polyfill(OrderedDict.update, OrderedDict.__init__)
def update_ordered(self: Any, source: Any = (), /, **named: Any) -> None:
    for key, value in pairs_of(source):
        self[key] = value
    for key, value in named.items():
        self[key] = value


@polyfill(dict.setdefault)
def setdefault(self: Any, key: Any, default: Any = None, /) -> Any:
    if not dict.__contains__(self, key):
        dict.__setitem__(self, key, default)
    return dict.get(self, key)


@polyfill(OrderedDict.setdefault)
def setdefault_ordered(self: Any, key: Any, default: Any = None) -> Any:
    if key in self:
        return self[key]
    self[key] = default
    return default


@polyfill(OrderedDict.popitem)
def popitem(self: Any, last: bool = True) -> Any:
    keys = OrderedDict.keys(self) if isinstance(self, OrderedDict) else dict.keys(self)
    key = next(reversed(keys) if last else iter(keys), Absent)
    if key is Absent:
        give_up("popitem() of an empty dict")
    return key, dict.pop(self, key)


polyfill(dict.popitem)(lambda self, /: popitem(self))
polyfill(dict.copy)(lambda self: dict(self))
polyfill(OrderedDict.copy)(lambda self: type(self)(self))
polyfill(defaultdict.copy, defaultdict.__copy__)(lambda d: type(d)(d.default_factory, d))


@polyfill(*methods(DICTS, "fromkeys"))
def fromkeys(cls: Any, keys: Any, value: Any = None, /) -> Any:
    made = cls()
    for key in keys:
        made[key] = value
    return made


@polyfill(dict.__or__)
def merged(self: Any, other: Any, /) -> Any:
    return {**self, **other} if isinstance(other, dict) else NotImplemented


@polyfill(dict.__ior__)
def merge_in_place(self: Any, other: Any, /) -> Any:
    update(self, other)
    return self


@polyfill(dict.__eq__)
def dicts_equal(self: Any, other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    return dict.__len__(self) == dict.__len__(other) and all(
        dict.__contains__(other, key) and same(value, dict.get(other, key))
        for key, value in dict.items(self)
    )


@polyfill(OrderedDict.__eq__)
def ordered_dicts_equal(self: Any, other: Any, /) -> Any:
    answer = dicts_equal(self, other)
    order_matters = answer is True and isinstance(other, OrderedDict)
    return list(self) == list(other) if order_matters else answer


def opposite(answer: Any) -> Any:
    return answer if answer is NotImplemented else not answer


polyfill(dict.__ne__)(lambda self, other, /: opposite(dicts_equal(self, other)))
polyfill(OrderedDict.__ne__)(lambda self, other, /: opposite(ordered_dicts_equal(self, other)))


@polyfill(dict.__repr__)
def show_dict(self: Any, /) -> str:
    return "{" + ", ".join([f"{key!r}: {value!r}" for key, value in dict.items(self)]) + "}"


@polyfill(defaultdict.__init__)
def initialise_with_default(self: Any, factory: Any = None, /, *args: Any, **named: Any) -> None:
    if factory is not None and not callable(factory):
        give_up("a default factory that is not callable")
    self.default_factory = factory
    update(self, *args, **named)


@polyfill(defaultdict.__missing__)
def missing(self: Any, key: Any, /) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    self[key] = value = self.default_factory()
    return value


@polyfill(_count_elements)
def count_elements(counts: Any, iterable: Any, /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


@polyfill(SimpleNamespace.__init__)
def initialise_namespace(self: Any, /, **named: Any) -> None:
    self.__dict__.update(named)


# Views and read-only proxies. The other operators of `keys()` are with the sets.

polyfill(*methods((KEYS, VALUES, ITEMS), "__len__"))(lambda self: dict.__len__(underlying(self)))
polyfill(*methods(KEYS, "__contains__"))(lambda self, key: dict.__contains__(underlying(self), key))
polyfill(*methods(KEYS, "isdisjoint"))(lambda self, other: not any(key in self for key in other))


@polyfill(*methods(KEYS, "__and__ __rand__"))
def intersection(self: Any, other: Any, /) -> set[Any]:
    """CPython's own steps. Most ask the dict only for some keys, so the rest need no guard."""
    if type(other) is set and len(self) <= len(other):
        return other.intersection(self)
    if isinstance(other, (KEYS, ITEMS)) and len(other) > len(self):
        self, other = other, self
    return {key for key in other if key in self}


@polyfill(*methods(ITEMS, "__contains__"))
def has_item(self: Any, pair: Any, /) -> bool:
    if not isinstance(pair, tuple) or len(pair) != 2:
        return False
    found = dict.get(underlying(self), pair[0], Absent)
    return found is not Absent and same(found, pair[1])


def proxy_method(name: str) -> None:
    @polyfill(*methods(MappingProxyType, name))
    def forward(self: Any, *args: Any) -> Any:
        return getattr(underlying(self), name)(*args)


for _name in "__getitem__ __contains__ __len__ __iter__ __reversed__ get keys values items".split():
    proxy_method(_name)


# How `copy.copy` and `copy.deepcopy` take an object apart


@polyfill(object.__getstate__)
def get_state(self: Any, /) -> Any:
    if any(vars(cls).get("__slots__") for cls in type(self).__mro__):
        give_up("copying an object with __slots__")
    return getattr(self, "__dict__", None) or None


@polyfill(object.__reduce_ex__)
def reduce_object(self: Any, protocol: int, /) -> Any:
    cls = type(self)
    if cls.__reduce__ is not object.__reduce__:
        return self.__reduce__()
    is_plain = cls.__new__ is object.__new__ or isinstance(self, (list, dict))
    if protocol < 2 or not is_plain or hasattr(cls, "__getnewargs_ex__"):
        give_up(f"copying a {cls.__name__}")
    args = self.__getnewargs__() if hasattr(cls, "__getnewargs__") else ()
    items = iter(self) if isinstance(self, list) else None
    entries = iter(self.items()) if isinstance(self, dict) else None
    return __newobj__, (cls, *args), self.__getstate__(), items, entries


@polyfill(OrderedDict.__reduce__)
def reduce_ordered(self: Any, /) -> Any:
    return type(self), (), self.__getstate__(), None, iter(self.items())
