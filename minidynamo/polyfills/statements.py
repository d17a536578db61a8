"""The rarer statements, such as `import` and `match`: their instructions, and their parts in C."""

import contextlib
import importlib
import importlib.util
import sys
from typing import Any

from minidynamo.guards.checks import is_present
from minidynamo.guards.sources import InstanceDict, Item, Known
from minidynamo.polyfills.primitives import Absent, give_up
from minidynamo.tracer import attributes, calls, data, iteration, mappings, objects, reading
from minidynamo.tracer.breaks import Break, Restart, Unsupported, unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.opcodes.expressions import must_iterate
from minidynamo.tracer.opcodes.variables import cell, unbound
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Lazy, Variable, new_list

# `import` inside a function is a guarded read of `sys.modules`.

MODULES = Item(InstanceDict(Known(sys)), Known("modules"))


def find_module(trace: Trace, name: str) -> Variable:
    # A first import runs the module, which may do anything, so it is a graph break. Once it has
    # run, the guard below fails and the frame is traced whole. Only `fullgraph` cannot wait.
    if name not in sys.modules and trace.options.fullgraph:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
        if name in sys.modules:
            raise Restart
    modules = reading.read(trace, Lazy(sys.modules, MODULES))
    module = mappings.lookup(trace, modules, Constant(name))
    if module is None or reading.is_none(trace, module):
        if name not in sys.modules:
            trace.break_guards.append(trace.guard(is_present(Item(MODULES, Known(name)), False)))
        raise Unsupported(Break.PYTHON, f"the module {name} has not been imported yet")
    return module


@opcode
def import_name(frame: Frame, name: str) -> None:
    """level, from_list -- module"""
    trace = frame.trace
    level, from_list = (data.to_python(trace, each) for each in frame.pop_many(2))
    if level:
        package = data.to_python(trace, frame.load_global("__package__"))
        try:
            name = importlib.util.resolve_name("." * level + name, package)
        except ImportError as error:
            raise Unsupported(Break.RAISES, str(error)) from None
    module = find_module(trace, name)
    for member in from_list or ():
        if attributes.find_attribute(trace, module, member) is None:
            find_module(trace, f"{name}.{member}")
    frame.push(module if from_list else find_module(trace, name.partition(".")[0]))


@opcode
def import_from(frame: Frame, name: str) -> None:
    """module -- module, value"""
    found = attributes.find_attribute(frame.trace, frame.stack[-1], name)
    if found is None:
        raise unsupported(f"importing {name!r}, which its module does not have yet,")
    frame.push(found)


# `match` inlines polyfills.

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
    frame.push(frame.apply(len, frame.stack[-1]))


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
    frame.push(frame.apply(values_of, *frame.stack[-2:]))


@opcode
def match_class(frame: Frame, positional: int) -> None:
    """subject, class, keyword names -- the attributes or None"""
    frame.push(frame.apply(attributes_of, *frame.pop_many(3), Constant(positional)))


# Starred targets, and `del` of anything but a local


@opcode
def unpack_ex(frame: Frame, counts: int) -> None:
    """iterable -- items after the star, list, items before it"""
    items = iteration.all_items(frame.trace, must_iterate(frame, frame.pop()))
    start, stop = counts & 0xFF, len(items) - (counts >> 8)
    if stop < start:
        raise Unsupported(Break.RAISES, "too few values are unpacked")
    frame.push(*reversed([*items[:start], new_list(items[start:stop]), *items[stop:]]))


@opcode
def delete_attr(frame: Frame, name: str) -> None:
    """owner --"""
    attributes.set_attribute(frame.trace, frame.pop(), name, None)


@opcode
def delete_subscr(frame: Frame, _: None) -> None:
    """container, key --"""
    container, key = frame.pop_many(2)
    calls.call_special(frame.trace, container, "__delitem__", key)


@opcode
def delete_deref(frame: Frame, name: str) -> None:
    """--"""
    if objects.field(frame.trace, cell(frame, name), "cell_contents") is None:
        raise unbound(name)
    objects.set_field(frame.trace, cell(frame, name), "cell_contents", None)


@opcode
def delete_global(frame: Frame, name: str) -> None:
    """--"""
    if mappings.remove(frame.trace, frame.namespace(), Constant(name)) is None:
        raise unbound(name)
