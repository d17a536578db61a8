"""Instructions for the stack and for variables."""

import types
from typing import Any

from minidynamo.tracer import data, mappings, objects, reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.values import NULL, Constant, Object, new_object

# The stack


@opcode
def load_const(frame: Frame, constant: Any) -> None:
    """-- constant"""
    frame.push(data.from_python(constant))


@opcode
def push_null(frame: Frame, _: None) -> None:
    """-- NULL"""
    frame.push(NULL)


@opcode
def pop_top(frame: Frame, _: None) -> None:
    """value --"""
    frame.pop()


@opcode
def copy(frame: Frame, depth: int) -> None:
    """value, ... -- value, ..., value"""
    frame.push(frame.stack[-depth])


@opcode
def swap(frame: Frame, depth: int) -> None:
    """deep, ..., top -- top, ..., deep"""
    frame.stack[-1], frame.stack[-depth] = frame.stack[-depth], frame.stack[-1]


# Variables


def unbound(name: str) -> Unsupported:
    return Unsupported(Break.RAISES, f"the variable {name!r} has no value")


@opcode
def load_fast(frame: Frame, name: str) -> None:
    """-- value"""
    if name not in frame.slots:
        raise unbound(name)
    frame.push(frame.slots[name])


@opcode
def load_fast_and_clear(frame: Frame, name: str) -> None:
    """-- value or NULL"""
    frame.push(frame.slots.pop(name, NULL))


@opcode
def store_fast(frame: Frame, name: str) -> None:
    """value or NULL --"""
    frame.slots[name] = frame.pop()
    if frame.slots[name] is NULL:
        del frame.slots[name]


@opcode
def delete_fast(frame: Frame, name: str) -> None:
    """--"""
    if frame.slots.pop(name, None) is None:
        raise unbound(name)


@opcode
def make_cell(frame: Frame, name: str) -> None:
    """--"""
    frame.slots[name] = new_object(types.CellType, cell_contents=frame.slots.get(name))


def cell(frame: Frame, name: str) -> Object:
    return reading.read(frame.trace, frame.slots[name])


@opcode
def load_deref(frame: Frame, name: str) -> None:
    """-- value"""
    value = objects.field(frame.trace, cell(frame, name), "cell_contents")
    if value is None:
        raise unbound(name)
    frame.push(value)


@opcode
def store_deref(frame: Frame, name: str) -> None:
    """value --"""
    objects.set_field(frame.trace, cell(frame, name), "cell_contents", frame.pop())


@opcode
def load_global(frame: Frame, name: str) -> None:
    """-- value"""
    frame.push(frame.load_global(name))


@opcode
def store_global(frame: Frame, name: str) -> None:
    """value --"""
    mappings.store(frame.trace, frame.namespace(), Constant(name), frame.pop())
