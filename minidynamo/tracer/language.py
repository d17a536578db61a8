"""Parts of the language that CPython writes in C: `match`, `**`, exceptions' text, and copying."""

from collections import OrderedDict
from copyreg import __newobj__  # type: ignore[attr-defined]
from typing import Any

from minidynamo.tracer.primitives import Absent, give_up
from minidynamo.tracer.registry import methods, polyfill

MATCH_THEMSELVES = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def copy_mapping(mapping: Any) -> dict[Any, Any]:
    if not hasattr(mapping, "keys"):
        give_up("`**` of what is not a mapping")
    return {key: mapping[key] for key in mapping.keys()}  # noqa: SIM118


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if len(set(keys)) != len(keys):
        give_up("a pattern that repeats a key")
    values = []
    for key in keys:
        values.append(subject.get(key, Absent))
        if values[-1] is Absent:
            return None
    return tuple(values)


def match_class(subject: Any, cls: Any, keywords: Any, positional: int) -> tuple[Any, ...] | None:
    if not isinstance(cls, type):
        give_up("a class pattern without a class")
    if not isinstance(subject, cls):
        return None
    values, names = [], getattr(cls, "__match_args__", ())[:positional]
    if positional == 1 and not names and issubclass(cls, MATCH_THEMSELVES):
        values.append(subject)
    elif len(set(names + keywords)) != positional + len(keywords):
        give_up("a class pattern that does not fit __match_args__")
    for name in names + keywords:
        values.append(getattr(subject, name, Absent))
        if values[-1] is Absent:
            return None
    return tuple(values)


@polyfill(*methods((BaseException, AttributeError, NameError), "__str__"))
def exception_text(self: BaseException, /) -> str:
    return str(self.args[0] if len(self.args) == 1 else self.args) if self.args else ""


@polyfill(KeyError.__str__)
def key_error_text(self: KeyError, /) -> str:
    return repr(self.args[0]) if len(self.args) == 1 else exception_text(self)


@polyfill(BaseException.__repr__)
def show_exception(self: BaseException, /) -> str:
    return f"{type(self).__name__}({', '.join([repr(each) for each in self.args])})"


@polyfill(BaseException.with_traceback)
def with_traceback(self: BaseException, traceback: Any, /) -> BaseException:
    self.__traceback__ = traceback
    return self


@polyfill(object.__getstate__)
def get_state(self: Any, /) -> Any:
    if any(vars(cls).get("__slots__") for cls in type(self).__mro__):
        give_up("copying an object with __slots__")
    return getattr(self, "__dict__", None) or None


@polyfill(object.__reduce_ex__)
def reduce(self: Any, protocol: int, /) -> Any:
    """How `copy.copy` and `copy.deepcopy` take an object apart."""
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
