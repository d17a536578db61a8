"""The parts of `match` that CPython writes in C, for the opcodes to inline."""

from typing import Any

from minidynamo.tracer.primitives import Absent, give_up

MATCH_THEMSELVES = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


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
