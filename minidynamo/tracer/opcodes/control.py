"""Instructions for jumps, loops, calls and `with`."""

import types
from typing import Any

from minidynamo.cpython.instructions import Branch
from minidynamo.tracer import attributes, calls, iteration, mappings, objects, operators, reading
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.opcodes.expressions import dict_of, must_iterate
from minidynamo.tracer.values import NULL, Variable, new_object


@opcode
def native(frame: Frame, purpose: str) -> None:
    """An instruction that only the real interpreter runs."""
    raise unsupported(purpose)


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
def return_value(frame: Frame, _: None) -> Variable:
    """value --"""
    return frame.pop()


# Functions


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
    keywords: dict[Any, Variable] = {name: value for name, (_, value) in pairs}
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
        function.fields["__annotations__"] = dict_of(frame, items[::2], items[1::2])
    frame.push(function)


# Entering a `with` block. Leaving it is a plain call, unless there is an exception.


def special_method(frame: Frame, owner: Variable, name: str) -> Variable:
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
