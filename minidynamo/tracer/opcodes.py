"""One handler for each neutral instruction. Each docstring gives the effect on the stack.

A handler returns a value only to leave the frame with it.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minidynamo.cpython.instructions import Branch
from minidynamo.tracer import (
    attributes,
    calls,
    data,
    exceptions,
    generators,
    imports,
    iteration,
    mappings,
    objects,
    operators,
    reading,
    sequences,
    sets,
)
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.stand_ins import language
from minidynamo.tracer.values import (
    NONE,
    NULL,
    Constant,
    Object,
    Value,
    new_dict,
    new_list,
    new_object,
    new_tuple,
)

if TYPE_CHECKING:
    from minidynamo.tracer.frame import Frame

HANDLERS: dict[str, Callable[[Frame, Any], Value | None]] = {}
SEQUENCE_FLAG, MAPPING_FLAG = 1 << 5, 1 << 6


def opcode(handler: Callable[[Frame, Any], Value | None]) -> Callable[[Frame, Any], Value | None]:
    HANDLERS[handler.__name__.rstrip("_").upper()] = handler
    return handler


def apply(frame: Frame, function: Any, *args: Value) -> Value:
    return calls.call(frame.trace, Constant(function), list(args))


def peek(frame: Frame, depth: int) -> Any:
    return reading.read(frame.trace, frame.stack[-depth])


@opcode
def native(frame: Frame, purpose: str) -> None:
    """An instruction that only the real interpreter runs."""
    raise unsupported(purpose)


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
def delete_deref(frame: Frame, name: str) -> None:
    """--"""
    if objects.field(frame.trace, cell(frame, name), "cell_contents") is None:
        raise unbound(name)
    objects.set_field(frame.trace, cell(frame, name), "cell_contents", None)


@opcode
def load_global(frame: Frame, name: str) -> None:
    """-- value"""
    frame.push(frame.load_global(name))


@opcode
def store_global(frame: Frame, name: str) -> None:
    """value --"""
    mappings.store(frame.trace, frame.namespace(), Constant(name), frame.pop())


@opcode
def delete_global(frame: Frame, name: str) -> None:
    """--"""
    if mappings.remove(frame.trace, frame.namespace(), Constant(name)) is None:
        raise unbound(name)


@opcode
def import_name(frame: Frame, name: str) -> None:
    """level, from_list -- module"""
    level, from_list = (data.to_python(frame.trace, each) for each in frame.pop_many(2))
    frame.push(imports.import_name(frame, name, level, from_list))


@opcode
def import_from(frame: Frame, name: str) -> None:
    """module -- module, value"""
    found = attributes.find_attribute(frame.trace, frame.stack[-1], name)
    if found is None:
        raise unsupported(f"importing {name!r}, which its module does not have yet,")
    frame.push(found)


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
    frame.push(attributes.get_attribute(frame.trace, apply(frame, super, *args), name))


@opcode
def store_attr(frame: Frame, name: str) -> None:
    """value, owner --"""
    attributes.set_attribute(frame.trace, frame.pop(), name, frame.pop())


@opcode
def delete_attr(frame: Frame, name: str) -> None:
    """owner --"""
    attributes.set_attribute(frame.trace, frame.pop(), name, None)


@opcode
def store_subscr(frame: Frame, _: None) -> None:
    """value, container, key --"""
    value, container, key = frame.pop_many(3)
    operators.set_item(frame.trace, container, key, value)


@opcode
def delete_subscr(frame: Frame, _: None) -> None:
    """container, key --"""
    container, key = frame.pop_many(2)
    calls.call_special(frame.trace, container, "__delitem__", key)


@opcode
def operator(frame: Frame, argument: tuple[Any, int]) -> None:
    """operands -- function(*operands), for arithmetic, comparisons, subscripts and the like"""
    function, count = argument
    frame.push(apply(frame, function, *frame.pop_many(count)))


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


@opcode
def build_set(frame: Frame, count: int) -> None:
    """items -- set"""
    frame.push(apply(frame, set, new_list(frame.pop_many(count))))


def push_dict(frame: Frame, keys: list[Value], values: list[Value]) -> None:
    made = new_dict()
    for key, value in zip(keys, values, strict=True):
        mappings.store(frame.trace, made, key, value)
    frame.push(made)


@opcode
def build_map(frame: Frame, count: int) -> None:
    """key, value, key, value, ... -- dict"""
    items = frame.pop_many(2 * count)
    push_dict(frame, items[::2], items[1::2])


@opcode
def build_const_key_map(frame: Frame, count: int) -> None:
    """values, keys -- dict"""
    push_dict(frame, iteration.all_items(frame.trace, frame.pop()), frame.pop_many(count))


@opcode
def build_string(frame: Frame, count: int) -> None:
    """strings -- string"""
    frame.push(apply(frame, str.join, Constant(""), new_list(frame.pop_many(count))))


@opcode
def format_value(frame: Frame, argument: tuple[Any, bool]) -> None:
    """value, perhaps a format -- string"""
    conversion, has_format = argument
    value, *rest = frame.pop_many(1 + has_format)
    frame.push(
        apply(frame, format, apply(frame, conversion, value) if conversion else value, *rest)
    )


@opcode
def list_append(frame: Frame, depth: int) -> None:
    """list, ..., item -- list, ..."""
    sequences.append(frame.trace, peek(frame, depth + 1), frame.pop())


@opcode
def list_extend(frame: Frame, depth: int) -> None:
    """list, ..., iterable -- list, ..."""
    apply(frame, list.extend, peek(frame, depth + 1), must_iterate(frame, frame.pop()))


@opcode
def set_add(frame: Frame, depth: int) -> None:
    """set, ..., item -- set, ..."""
    sets.add(frame.trace, peek(frame, depth + 1), frame.pop())


@opcode
def set_update(frame: Frame, depth: int) -> None:
    """set, ..., iterable -- set, ..."""
    apply(frame, set.update, peek(frame, depth + 1), frame.pop())


@opcode
def map_add(frame: Frame, depth: int) -> None:
    """dict, ..., key, value -- dict, ..."""
    mappings.store(frame.trace, peek(frame, depth + 2), *frame.pop_many(2))


def merge(frame: Frame, depth: int, may_overwrite: bool) -> None:
    target, other = peek(frame, depth + 1), reading.read(frame.trace, frame.pop())
    if not mappings.is_plain(frame.trace, other):
        other = apply(frame, language.copy_mapping, other)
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


def must_iterate(frame: Frame, value: Value) -> Value:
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


@opcode
def unpack_ex(frame: Frame, counts: int) -> None:
    """iterable -- items after the star, list, items before it"""
    items = iteration.all_items(frame.trace, must_iterate(frame, frame.pop()))
    start, stop = counts & 0xFF, len(items) - (counts >> 8)
    if stop < start:
        raise Unsupported(Break.RAISES, "too few values are unpacked")
    frame.push(*reversed([*items[:start], new_list(items[start:stop]), *items[stop:]]))


# Control flow


@opcode
def jump(frame: Frame, branch: Branch) -> None:
    """--"""
    frame.jump(branch.target)


@opcode
def pop_jump_if(frame: Frame, branch: Branch) -> None:
    """value --"""
    if isinstance(branch.when, bool):
        taken = operators.truth(frame.trace, frame.pop()) == branch.when
    else:
        taken = reading.is_none(frame.trace, frame.pop()) == (branch.when == "None")
    if taken:
        frame.jump(branch.target)


@opcode
def get_iter(frame: Frame, _: None) -> None:
    """iterable -- iterator"""
    frame.push(iteration.get_iterator(frame.trace, frame.pop()))


@opcode
def for_iter(frame: Frame, branch: Branch) -> None:
    """iterator -- iterator, item. At the end: iterator --, and jump."""
    if item := iteration.next_item(frame.trace, frame.stack[-1]):
        frame.push(item)
    else:
        frame.pop()
        frame.jump(branch.target)


@opcode
def return_value(frame: Frame, _: None) -> Value:
    """value --"""
    return frame.pop()


# Functions and generators


@opcode
def call(frame: Frame, argument: tuple[int, tuple[str, ...]]) -> None:
    """callable and NULL (or callable, first argument), arguments -- result"""
    count, names = argument
    callee, *args = (each for each in frame.pop_many(count + 2) if each is not NULL)
    split = len(args) - len(names)
    keywords = dict(zip(names, args[split:], strict=True))
    frame.push(calls.call(frame.trace, callee, args[:split], keywords))


@opcode
def call_function_ex(frame: Frame, has_keywords: bool) -> None:
    """callable and NULL, arguments, perhaps keywords -- result"""
    trace = frame.trace
    callee, args, *rest = (each for each in frame.pop_many(3 + has_keywords) if each is not NULL)
    positional = iteration.all_items(trace, must_iterate(frame, args))
    pairs = mappings.entries_of(trace, reading.read(trace, rest[0])).items() if rest else ()
    keywords: dict[Any, Value] = {name: value for name, (_, value) in pairs}
    if not all(type(name) is str for name in keywords):
        raise Unsupported(Break.RAISES, "a keyword is not a string")
    frame.push(calls.call(trace, callee, positional, keywords))


@opcode
def make_function(frame: Frame, parts: tuple[str, ...]) -> None:
    """parts such as defaults and closure, code -- function"""
    *values, code = frame.pop_many(len(parts) + 1)
    function = new_object(
        types.FunctionType, __code__=code, **dict(zip(parts, values, strict=True))
    )
    function.fields[".globals of"] = frame.globals_of
    if "__annotations__" in parts:  # They come as a flat tuple of names and values.
        items = iteration.all_items(frame.trace, values[parts.index("__annotations__")])
        push_dict(frame, items[::2], items[1::2])
        function.fields["__annotations__"] = frame.pop()
    frame.push(function)


@opcode
def return_generator(frame: Frame, _: None) -> Value:
    """--"""
    return generators.Generator(frame)


@opcode
def yield_value(frame: Frame, _: None) -> Value:
    """value -- what is sent back"""
    return frame.pop()


@opcode
def send(frame: Frame, branch: Branch) -> None:
    """iterator, sent -- iterator, item. At the end: iterator, sent -- returned, and jump."""
    sent, inner = frame.pop(), peek(frame, 1)
    if isinstance(inner, generators.Generator):
        item = inner.resume(sent)
    elif sent is NONE and inner.source is None and objects.is_immutable(inner.cls):
        item = iteration.next_item(frame.trace, inner)
    else:
        raise unsupported(f"`yield from` a {inner.cls.__name__}")
    if item:
        frame.push(item)
    else:
        frame.stack[-1] = getattr(inner, "returned", NONE)
        frame.jump(branch.target)


# Exceptions and `with`


@opcode
def raise_varargs(frame: Frame, count: int) -> None:
    """perhaps an exception, perhaps its cause --"""
    trace = frame.trace
    if count == 0:
        current = reading.read(trace, exceptions.being_handled(trace))
        if not isinstance(current, Object):
            raise Unsupported(Break.RAISES, "there is no exception to raise again")
        raise exceptions.Raised(current)
    raised, *cause = frame.pop_many(count)
    exception = exceptions.instantiate(trace, raised)
    for each in cause:
        is_none = reading.is_none(trace, each)
        exceptions.set_cause(
            trace, exception, NONE if is_none else exceptions.instantiate(trace, each)
        )
    raise exceptions.throw(trace, exception)


@opcode
def reraise(frame: Frame, _: None) -> None:
    """exception --"""
    raise exceptions.Raised(reading.read(frame.trace, frame.pop()))


@opcode
def push_exc_info(frame: Frame, _: None) -> None:
    """exception -- the exception handled until now, exception"""
    exception = frame.pop()
    frame.push(frame.trace.handled[-1], exception)
    frame.trace.handled[-1] = exception


@opcode
def pop_except(frame: Frame, _: None) -> None:
    """the exception handled before --"""
    frame.trace.handled[-1] = frame.pop()


@opcode
def check_exc_match(frame: Frame, _: None) -> None:
    """exception, pattern -- exception, bool"""
    frame.push(Constant(exceptions.matches(frame.trace, frame.stack[-2], frame.pop())))


def special_method(frame: Frame, owner: Value, name: str) -> Value:
    cls = reading.type_of(frame.trace, owner)
    method = objects.class_attribute(frame.trace, cls, name)
    if method is None:
        raise Unsupported(Break.RAISES, f"a {cls.__name__} is not a context manager")
    return attributes.bind(frame.trace, method, owner, cls)


@opcode
def load_special(frame: Frame, name: str) -> None:
    """owner -- bound method"""
    frame.push(special_method(frame, frame.pop(), name))


@opcode
def before_with(frame: Frame, _: None) -> None:
    """manager -- its __exit__, what its __enter__ returns"""
    manager = frame.pop()
    enter, leave = (special_method(frame, manager, name) for name in ("__enter__", "__exit__"))
    frame.push(leave, calls.call(frame.trace, enter, []))


@opcode
def with_except_start(frame: Frame, depth: int) -> None:
    """__exit__, ..., exception -- the same, and what __exit__ returns"""
    exception = peek(frame, 1)
    traceback = objects.field(frame.trace, exception, "__traceback__") or NONE
    args = [Constant(exception.cls), exception, traceback]
    frame.push(calls.call(frame.trace, frame.stack[-depth], args))


# `match`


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
    frame.push(apply(frame, language.match_keys, *frame.stack[-2:]))


@opcode
def match_class(frame: Frame, positional: int) -> None:
    """subject, class, keyword names -- the attributes or None"""
    frame.push(apply(frame, language.match_class, *frame.pop_many(3), Constant(positional)))
