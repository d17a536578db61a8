"""Builtins that do arithmetic, and those that make text."""

import math
import sys
from typing import Any

import torch

from minidynamo.polyfills.primitives import fold, give_up
from minidynamo.tracer import calls, data, iteration, operators, reading
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.frame import Frame, opcode
from minidynamo.tracer.registry import methods, model, polyfill, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Variable, new_list


@polyfill(sum)
def sum_(iterable: Any, /, start: Any = 0) -> Any:
    if isinstance(start, (str, bytes)):
        give_up("sum() of strings")
    total, items = start, []
    for item in iterable:
        total = total + item
        items.append(item)
    # From 3.12 on, the real one makes up for rounding errors.
    return fold(sum, items, start) if type(total) is float and len(items) > 1 else total


@polyfill(math.prod)
def product(iterable: Any, /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


@polyfill(divmod)
def divmod_(dividend: Any, divisor: Any, /) -> Any:
    if type(dividend) is int and type(divisor) is int and divisor != 0:
        return dividend // divisor, dividend % divisor
    return fold(divmod, dividend, divisor)


@polyfill(pow)
def pow_(base: Any, exp: Any, mod: Any = None) -> Any:
    return base**exp if mod is None else fold(pow, base, exp, mod)


# `print`, `repr`, `str`, `format` and f-strings


@model(print)
def print_(trace: Trace, *args: Variable, **kwargs: Variable) -> None:
    raise Unsupported(Break.UNKNOWN_CALL, "print() has a side effect that a graph cannot hold")


def text(trace: Trace, value: Variable, method: str, *args: Variable) -> Variable:
    value = reading.read(trace, value)
    if operators.is_builtin_constant(value) and not callable(value.real):
        return data.fold(trace, getattr(value.cls, method), [value, *args], {})
    if issubclass(value.cls, torch.Tensor):
        raise Unsupported(Break.TENSOR_DATA, "the text of a tensor shows its data")
    result = calls.call_special(trace, value, method, *args)
    if reading.type_of(trace, result) is not str:
        raise unsupported(f"a {method} that does not return a str")
    return result


@model(repr, *methods(object, "__str__"))
def repr_(trace: Trace, value: Variable, /) -> Variable:
    return text(trace, value, "__repr__")


@model(str)
def str_(trace: Trace, value: Variable | None = None, /, *encoding: Variable) -> Any:
    if value is None or encoding:
        return data.fold(trace, str, [value, *encoding] if value else [], {})
    return text(trace, value, "__str__")


@model(format)
def format_(trace: Trace, value: Variable, specification: str = "", /) -> Variable:
    return text(trace, value, "__format__", Constant(specification))


@model(*methods(object, "__format__"))
def object_format(trace: Trace, value: Variable, specification: str, /) -> Variable:
    if specification:
        raise Unsupported(Break.RAISES, "this object takes no format specification")
    return text(trace, value, "__str__")


@model(str.join)
def join(trace: Trace, separator: str, parts: Variable, /) -> Any:
    texts = [data.to_python(trace, part) for part in iteration.all_items(trace, parts)]
    return data.run(trace, separator.join, texts)


@polyfill(*methods((BaseException, AttributeError, NameError), "__str__"))
def exception_text(self: BaseException, /) -> str:
    return str(self.args[0] if len(self.args) == 1 else self.args) if self.args else ""


@polyfill(KeyError.__str__)
def key_error_text(self: KeyError, /) -> str:
    return repr(self.args[0]) if len(self.args) == 1 else exception_text(self)


@polyfill(BaseException.__repr__)
def show_exception(self: BaseException, /) -> str:
    return f"{type(self).__name__}({', '.join([repr(each) for each in self.args])})"


pure(ascii, bin, chr, hex, oct, ord, bytes, sys.intern, type.__repr__)


@opcode
def build_string(frame: Frame, count: int) -> None:
    """strings -- string"""
    frame.push(frame.apply(str.join, Constant(""), new_list(frame.pop_many(count))))


@opcode
def format_value(frame: Frame, argument: tuple[Any, bool]) -> None:
    """value, perhaps a format -- string"""
    conversion, has_format = argument
    value, *rest = frame.pop_many(1 + has_format)
    converted = frame.apply(conversion, value) if conversion else value
    frame.push(frame.apply(format, converted, *rest))
