"""Instructions for attributes, items and operators, and for building and unpacking containers."""

from typing import Any

from minidynamo.tracer import attributes, iteration, mappings, operators, reading, sequences
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.values import Constant, Variable, new_dict, new_list, new_tuple

# Attributes, items and operators


@opcode
def load_attr(frame: Frame, name: str) -> None:
    """owner -- value"""
    frame.push(attributes.get_attribute(frame.trace, frame.pop(), name))


@opcode
def load_super_attr(frame: Frame, name: str) -> None:
    """super, class, self -- value"""
    function, *args = frame.pop_many(3)
    if not reading.is_same(frame.trace, function, Constant(super)):
        raise unsupported("a `super` that is not the builtin")
    frame.push(attributes.get_attribute(frame.trace, frame.apply(super, *args), name))


@opcode
def store_attr(frame: Frame, name: str) -> None:
    """value, owner --"""
    attributes.set_attribute(frame.trace, frame.pop(), name, frame.pop())


@opcode
def store_subscr(frame: Frame, _: None) -> None:
    """value, container, key --"""
    value, container, key = frame.pop_many(3)
    operators.set_item(frame.trace, container, key, value)


@opcode
def operator(frame: Frame, argument: tuple[Any, int]) -> None:
    """operands -- function(*operands), for arithmetic, comparisons, subscripts and the like"""
    function, count = argument
    if function in operators.BINARY:
        name, in_place = operators.BINARY[function]
        left, right = frame.pop_many(count)
        frame.push(operators.binary(frame.trace, name, left, right, in_place))
    else:
        frame.push(frame.apply(function, *frame.pop_many(count)))


@opcode
def is_op(frame: Frame, inverted: int) -> None:
    """left, right -- bool"""
    frame.push(Constant(reading.is_same(frame.trace, *frame.pop_many(2)) != inverted))


@opcode
def contains_op(frame: Frame, inverted: int) -> None:
    """item, container -- bool"""
    frame.push(Constant(operators.contains(frame.trace, frame.pop(), frame.pop()) != inverted))


# Building and unpacking


@opcode
def build_tuple(frame: Frame, count: int) -> None:
    """items -- tuple"""
    frame.push(new_tuple(frame.pop_many(count)))


@opcode
def build_list(frame: Frame, count: int) -> None:
    """items -- list"""
    frame.push(new_list(frame.pop_many(count)))


def dict_of(frame: Frame, keys: list[Variable], values: list[Variable]) -> Variable:
    made = new_dict()
    for key, value in zip(keys, values, strict=True):
        mappings.store(frame.trace, made, key, value)
    return made


@opcode
def build_map(frame: Frame, count: int) -> None:
    """key, value, key, value, ... -- dict"""
    items = frame.pop_many(2 * count)
    frame.push(dict_of(frame, items[::2], items[1::2]))


@opcode
def build_const_key_map(frame: Frame, count: int) -> None:
    """values, keys -- dict"""
    frame.push(dict_of(frame, iteration.all_items(frame.trace, frame.pop()), frame.pop_many(count)))


@opcode
def list_append(frame: Frame, depth: int) -> None:
    """list, ..., item -- list, ..."""
    sequences.append(frame.trace, frame.peek(depth + 1), frame.pop())


@opcode
def list_extend(frame: Frame, depth: int) -> None:
    """list, ..., iterable -- list, ..."""
    frame.apply(list.extend, frame.peek(depth + 1), must_iterate(frame, frame.pop()))


@opcode
def map_add(frame: Frame, depth: int) -> None:
    """dict, ..., key, value -- dict, ..."""
    mappings.store(frame.trace, frame.peek(depth + 2), *frame.pop_many(2))


def merge(frame: Frame, depth: int, may_overwrite: bool) -> None:
    target, other = frame.peek(depth + 1), reading.read(frame.trace, frame.pop())
    if not mappings.is_plain(frame.trace, other):
        if not attributes.find_attribute(frame.trace, other, "keys"):
            raise unsupported("`**` of what is not a mapping")
        other = frame.apply(dict, other)
    for key, value in mappings.entries_of(frame.trace, other).values():
        if not may_overwrite and mappings.lookup(frame.trace, target, key):
            raise Unsupported(Break.RAISES, "a keyword argument is given twice")
        mappings.store(frame.trace, target, key, value)


@opcode
def dict_update(frame: Frame, depth: int) -> None:
    """dict, ..., mapping -- dict, ..."""
    merge(frame, depth, may_overwrite=True)


@opcode
def dict_merge(frame: Frame, depth: int) -> None:
    """keywords, ..., mapping -- keywords, ..."""
    merge(frame, depth, may_overwrite=False)


def must_iterate(frame: Frame, value: Variable) -> Variable:
    """Unpacking what is not iterable has error messages of its own. Leave those to CPython."""
    cls = reading.type_of(frame.trace, value)
    if not hasattr(cls, "__iter__") and not hasattr(cls, "__getitem__"):
        raise Unsupported(Break.RAISES, f"a {cls.__name__} cannot be unpacked")
    return value


@opcode
def unpack_sequence(frame: Frame, count: int) -> None:
    """iterable -- last item, ..., first item"""
    items = iteration.all_items(frame.trace, must_iterate(frame, frame.pop()))
    if len(items) != count:
        raise Unsupported(Break.RAISES, f"{len(items)} values are unpacked into {count} names")
    frame.push(*reversed(items))
