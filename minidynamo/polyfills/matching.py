"""The `match` statement: what CPython does in C, and the instructions that inline it."""

from typing import Any

from minidynamo.polyfills.primitives import Absent, give_up
from minidynamo.tracer import (
    reading,
)
from minidynamo.tracer.frame import Frame
from minidynamo.tracer.opcodes.table import apply, opcode
from minidynamo.tracer.values import (
    Constant,
)

SEQUENCE_FLAG, MAPPING_FLAG = 1 << 5, 1 << 6
MATCH_THEMSELVES = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def values_of(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if len(set(keys)) != len(keys):
        give_up("a pattern that repeats a key")
    values = []
    for key in keys:
        values.append(subject.get(key, Absent))
        if values[-1] is Absent:
            return None
    return tuple(values)


def attributes_of(subject: Any, cls: Any, keywords: Any, positional: int) -> tuple[Any, ...] | None:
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


@opcode
def get_len(frame: Frame, _: None) -> None:
    """subject -- subject, its length"""
    frame.push(apply(frame, len, frame.stack[-1]))


@opcode
def match_sequence(frame: Frame, _: None) -> None:
    """subject -- subject, bool"""
    flags = reading.type_of(frame.trace, frame.stack[-1]).__flags__
    frame.push(Constant(bool(flags & SEQUENCE_FLAG)))


@opcode
def match_mapping(frame: Frame, _: None) -> None:
    """subject -- subject, bool"""
    flags = reading.type_of(frame.trace, frame.stack[-1]).__flags__
    frame.push(Constant(bool(flags & MAPPING_FLAG)))


@opcode
def match_keys(frame: Frame, _: None) -> None:
    """subject, keys -- subject, keys, their values or None"""
    frame.push(apply(frame, values_of, *frame.stack[-2:]))


@opcode
def match_class(frame: Frame, positional: int) -> None:
    """subject, class, keyword names -- the attributes or None"""
    frame.push(apply(frame, attributes_of, *frame.pop_many(3), Constant(positional)))
