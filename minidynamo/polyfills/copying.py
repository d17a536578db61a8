"""How `copy.copy` and `copy.deepcopy` take an object apart."""

from collections import OrderedDict
from copyreg import __newobj__  # type: ignore[attr-defined]
from typing import Any

from minidynamo.polyfills.primitives import give_up
from minidynamo.tracer.registry import polyfill


@polyfill(object.__getstate__)
def get_state(self: Any, /) -> Any:
    if any(vars(cls).get("__slots__") for cls in type(self).__mro__):
        give_up("copying an object with __slots__")
    return getattr(self, "__dict__", None) or None


@polyfill(object.__reduce_ex__)
def reduce(self: Any, protocol: int, /) -> Any:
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
