"""Numbers that change from call to call (Dynamo: automatic dynamic shapes, `SymNodeVariable`).

A number or size is a constant the first time it is seen, and a symbol once it has changed.
Arithmetic on symbols builds expressions, and a question about one is answered for this call and
guarded. Only then does it matter which value it had.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minidynamo import events, tensors
from minidynamo.events.tracing import SizeFixed, parse_stack
from minidynamo.guards.checks import has_type, is_exactly
from minidynamo.guards.sources import Apply, Argument, Item, Known, Source, short_name
from minidynamo.plugins import Table
from minidynamo.settings import config
from minidynamo.tensors import Expr, calculate, expression_of, hint_of, simplified
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.trace import MOST_VALUES, Trace
from minidynamo.tracer.values import Constant, Identity, Number, Tensor, Variable

CHANGING_NUMBERS: Table[str, Callable[[Source], bool]] = Table("changing numbers")
"""By its key in a dict, the test for a float that is a symbol from the first call on."""


@dataclass
class SymbolOrigin:
    source: Source
    symbolic: Any
    size_of: tuple[Tensor, int] | None = None


def refuse_if_it_keeps_changing(
    trace: Trace, name: str, real: Any, is_number: bool = False
) -> None:
    """Break here rather than compile for yet another value.

    At a function's start only a number does so, and only when the recompile limit draws near:
    there a break costs a graph that would otherwise be whole.
    """
    options = trace.options
    if options.fullgraph or not (
        options.is_resumed or (is_number and options.dynamic is not False)
    ):
        return
    most = MOST_VALUES if options.is_resumed else max(MOST_VALUES, config.recompile_limit - 2)
    if options.observe(name, real) > most:
        reason = f"{name} keeps changing, and here it would have to be a constant"
        raise Unsupported(Break.CHANGING_VALUE, reason)


def read_number(trace: Trace, real: int | float, source: Source) -> Number | None:
    """A symbol for an int or float from outside, or None if it should be a constant."""
    dynamic = trace.options.dynamic
    has_changed = trace.options.observe(source.name, real) > 1
    wanted = has_changed or (dynamic and isinstance(source, Argument))
    fits = abs(real) < 2**62 if type(real) is int else math.isfinite(real)
    if not ((wanted and dynamic is not False) or is_known_to_change(real, source)) or not fits:
        refuse_if_it_keeps_changing(trace, source.name, real)
        return None
    if not source.has_fixed_type:
        trace.guard(has_type(source, type(real)))
    number = Number(new_symbol(trace, real, source, is_size=False).symbolic, type(real))
    number.source = source
    return number


def is_known_to_change(real: int | float, source: Source) -> bool:
    key = source.operands[1].constant if type(source) is Item else None
    applies = type(real) is float and type(key) is str and CHANGING_NUMBERS.find(key)
    return bool(applies and applies(source))


def new_symbol(trace: Trace, hint: int | float, source: Source, is_size: bool) -> SymbolOrigin:
    name = f"s{len(trace.symbols)}" if is_size else short_name(source)
    while name in trace.fake_mode.shape_env.symbols:
        name += "_"
    symbolic = trace.fake_mode.shape_env.new_symbol(name, hint, is_size)
    trace.symbols[name] = SymbolOrigin(source, symbolic)
    return trace.symbols[name]


def number_value(result: Any) -> Variable:
    """The value for a plain or symbolic number."""
    result = simplified(result)
    hint = hint_of(result)
    return Constant(result) if hint is result else Number(result, type(hint))


def is_number(value: Variable) -> bool:
    return isinstance(value, Number | Constant) and value.cls in (int, float, bool)


def operate(trace: Trace, function: Callable[..., Any], *operands: Any) -> Variable | None:
    """Apply a pure function to numbers without specializing them. None if it needs their values."""
    if not all(map(is_number, operands)) or not any(isinstance(x, Number) for x in operands):
        return None
    plain = [each.symbolic if isinstance(each, Number) else each.real for each in operands]
    try:
        if type(function(*map(hint_of, plain))) not in (int, float, bool):
            return None
    except (ArithmeticError, TypeError, ValueError):
        return None
    result = number_value(calculate(function, *plain))
    collect_guards(trace)
    may_raise = function is operator.pow or function.__module__ != "_operator"
    if may_raise and isinstance(result, Number):  # Even if nothing uses it: `math.log(0)`.
        trace.guard(has_type(source_of_number(trace, result), result.cls))
    return result


def truth(trace: Trace, number: Number) -> bool:
    answer = bool(number.symbolic)
    collect_guards(trace)
    return answer


def specialize(trace: Trace, value: Variable) -> Variable:
    """The value itself, unless it is a symbolic number: that is guarded to be what it is now."""
    if isinstance(value, Identity):
        raise unsupported("the number that id() returns")
    if not isinstance(value, Number):
        return value
    constant = Constant(tensors.specialize(value.symbolic))
    collect_guards(trace)
    return constant


def source_of(trace: Trace, expression: Expr) -> Source:
    """A source that computes an expression from the frame's inputs."""

    def wrap(operand: Any) -> Source:
        return operand if isinstance(operand, Source) else Known(operand)

    def apply(function: Callable[..., Any], *operands: Any) -> Source:
        return Apply(function, *map(wrap, operands))

    return wrap(expression.evaluate(lambda name: trace.symbols[name].source, apply))


def source_of_number(trace: Trace, number: Number) -> Source:
    return number.source or source_of(trace, expression_of(number.symbolic))


def collect_guards(trace: Trace, may_break: bool = True) -> None:
    """Turn what has lately been assumed about symbols into guards, blamed on the current line."""
    shape_env = trace.fake_mode.shape_env
    for condition in shape_env.guards[trace.shape_guards_seen :]:
        trace.guard(is_exactly(source_of(trace, condition), True))
    for index in range(trace.fixed_seen, len(shape_env.fixed)):
        expression, operation = shape_env.fixed[index]
        for symbol in expression.symbols() if may_break else ():
            if not symbol.is_size:
                name = trace.symbols[symbol.name].source.name
                refuse_if_it_keeps_changing(trace, name, symbol.hint, is_number=True)
        equation = f"{source_of(trace, expression).name} == {expression.hint}"
        stack = parse_stack(shape_env.fixed_at.get(index)) or trace.user_stack()
        events.emit(SizeFixed(equation, operation, stack[-1]))
    trace.shape_guards_seen, trace.fixed_seen = len(shape_env.guards), len(shape_env.fixed)
