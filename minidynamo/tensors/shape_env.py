"""The symbols of one trace, and everything that was assumed about them (PyTorch: `ShapeEnv`).

Whenever code needs a real answer about a symbolic number, it gets the answer that holds for the
call being traced, and the question goes into `guards`: the graph is valid for the calls that
would have answered the same.
"""

import math
import operator
from typing import Any

from minidynamo import plugins
from minidynamo.tensors import expressions, numbers
from minidynamo.tensors.expressions import Expr, Function, Literal, Operation, Symbol, build
from minidynamo.tensors.fake_tensor import NeedsData

# A long loop over a symbolic number would otherwise grow an expression without end.
_MAX_DEPTH, _MAX_LENGTH = 64, 20_000


class ShapeEnv:
    unbacked: Any = None
    """Once a number has been read from a tensor, the plug-in's record of such numbers."""

    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.guards: list[Expr] = []
        self.fixed: list[tuple[Expr, str]] = []
        """Each expression that was tied to one value, and the op that needed that."""
        self.fixed_at: dict[int, str] = {}
        """The user's stack for the entries of `fixed` where it is known, by their index."""
        self.current_op = "Python code"
        self._current_stack_trace: str | None = None
        self.replacements: dict[Expr, Expr] = {}
        """What guards have shown to be equal to a constant, or to an older symbol."""
        self._assumed: set[Expr] = set()
        self._ranges: dict[Expr, tuple[float, float]] = {}
        self._built: dict[tuple[Any, ...], Expr] = {}

    def new_symbol(self, name: str, hint: int | float, is_size: bool) -> Any:
        """A SymInt or SymFloat. A size is assumed to be at least 2; the caller guards that."""
        plugins.load("substitutes: for symbols")
        if name in self.symbols:
            known = self.symbols[name]
            if (repr(known.hint), known.is_size) != (repr(hint), is_size):
                raise ValueError(f"there is already another symbol called {name}")
        return numbers.wrap(self, self.symbols.setdefault(name, Symbol(name, hint, is_size)))

    def blame(self, op: str, stack_trace: str | None) -> None:
        """Name the op that runs next, in case it specializes something."""
        self.current_op, self._current_stack_trace = op, stack_trace

    def compute(self, function: Function, *operands: Expr) -> Expr:
        """`function(*operands)`, with guards that it does not raise or change its type."""
        key = (function, *operands)
        if key not in self._built:
            if function in (operator.truediv, operator.floordiv, operator.mod):
                self.decide(self.compute(operator.ne, operands[1], Literal(0)))
            elif function in (operator.lshift, operator.rshift):
                self.decide(self.compute(operator.ge, operands[1], Literal(0)))
            elif function is operator.pow:
                self._guard_power(*operands)
            operands = tuple(map(self.simplify, operands))
            if any(each.depth > _MAX_DEPTH or len(each.source) > _MAX_LENGTH for each in operands):
                operands = tuple(Literal(self.specialize(each)) for each in operands)
            self._built[key] = self.simplify(build(function, *operands))
        return self._built[key]

    def _guard_power(self, base: Expr, exponent: Expr) -> None:
        # `2 ** -1` is a float, `0 ** -1` raises and `(-1) ** 0.5` is complex.
        if self.decide(self.compute(operator.lt, exponent, Literal(0))):
            self.decide(self.compute(operator.ne, base, Literal(0)))
        is_negative = self.compute(operator.lt, base, Literal(0))
        is_float = type(exponent.hint) is float
        if is_float and self.decide(is_negative) and not self.specialize(exponent).is_integer():
            self.specialize(base)

    def simplify(self, expr: Expr) -> Expr:
        """The expression with everything replaced that guards have since settled."""
        if not self.replacements or isinstance(expr, Literal):
            return expr
        key = (self.simplify, expr)
        if key not in self._built:
            if isinstance(expr, Operation):
                expr = self._rebuild(expr)
            if expr in self.replacements:
                expr = self.simplify(self.replacements[expr])
            self._built[key] = expr
        return self._built[key]

    def _rebuild(self, expr: Operation) -> Expr:
        if not isinstance(expr, expressions.Polynomial):
            operands = tuple(map(self.simplify, expr.operands))
            return expr if operands == expr.operands else build(expr.function, *operands)
        if all(self.simplify(factor) == factor for monomial in expr.terms for factor in monomial):
            return expr
        return expressions.from_terms(expressions.substitute(expr.terms, self.simplify))

    def decide(self, condition: Expr) -> bool:
        """The truth of a condition in this call, guarded unless earlier guards imply it."""
        condition = self.simplify(condition)
        if not isinstance(condition, Literal):
            self._assume(condition if condition.hint else _negate(condition))
        return condition.hint

    def specialize(self, expr: Expr) -> Any:
        """The value of an expression in this call, guarded to be the same in every call."""
        expr, value = self.simplify(expr), expr.hint
        if isinstance(expr, Literal):
            return value
        if type(value) is bool:
            return self.decide(expr)
        if type(value) is float and math.isnan(value):
            self.decide(build(operator.ne, expr, expr))
        else:
            self.decide(build(operator.eq, expr, Literal(value)))
        if type(value) is float and value == 0:  # 0.0 == -0.0
            sign = build(math.copysign, Literal(1.0), expr)
            self.decide(build(operator.gt, sign, Literal(0)))
        if not isinstance(self.simplify(expr), Literal):
            self._replace(self.simplify(expr), Literal(value))
        return value

    def _assume(self, fact: Expr) -> None:
        if fact in self._assumed:
            return
        if self.unbacked and numbers.is_unbacked(fact):
            raise NeedsData("what it does depends on a number that was read from a tensor")
        self._assumed.add(fact)
        match fact:
            case Operation(function=operator.and_, operands=parts):
                for part in parts:
                    self.decide(part)
            case Operation(function=function, operands=(left, right)) if _compares_integers(fact):
                if self._narrow(function, left, right):
                    self.guards.append(fact)
            case _:
                self.guards.append(fact)

    def _narrow(self, function: Function, left: Expr, right: Expr) -> bool:
        """Learn from a comparison of integers. False if it tells nothing new."""
        terms = dict(expressions.terms_of(build(operator.sub, left, right)))
        limit = -terms.pop((), 0)
        body = expressions.from_terms(terms)
        low, high = self._ranges.get(body) or expressions.bounds(body)
        if expressions.decide_within(function, low, high, limit):
            return False
        if function in (operator.eq, operator.ge, operator.gt):
            low = max(low, limit + (function is operator.gt))
        if function in (operator.eq, operator.le, operator.lt):
            high = min(high, limit - (function is operator.lt))
        if function is operator.ne:
            low, high = low + (low == limit), high - (high == limit)
        self._ranges[body] = low, high
        if low == high and isinstance(left, Symbol) and isinstance(right, Symbol):
            # Keep the size if only one of the two is a size: more is known about it.
            names = list(self.symbols)
            kept, dropped = sorted(
                (left, right), key=lambda s: (not s.is_size, names.index(s.name))
            )
            if low == 0:
                self._replace(dropped, kept)
        elif low == high:
            self._replace(body, Literal(body.hint))
        return True

    def _replace(self, old: Expr, new: Expr) -> None:
        self.replacements[old] = new
        self._built.clear()
        if isinstance(new, Literal) and not _is_relation(old):
            if self._current_stack_trace:
                self.fixed_at[len(self.fixed)] = self._current_stack_trace
            self.fixed.append((old, self.current_op))


def _is_relation(expr: Expr) -> bool:
    """Whether tying this to a value leaves its symbols free, as in `a % 8` or `a - b`."""
    if isinstance(expr, expressions.Polynomial):
        return min(expr.terms.values()) < 0
    return isinstance(expr, Operation) and expr.function is operator.mod


def _compares_integers(expr: Expr) -> bool:
    return (
        isinstance(expr, Operation)
        and expr.function in expressions.NEGATED
        and all(type(operand.hint) is int for operand in expr.operands)
    )


def _negate(condition: Expr) -> Expr:
    match condition:
        case Operation(function=operator.not_, operands=(inner,)):
            return inner
        case Operation(function=operator.or_, operands=parts):
            return Operation(operator.and_, *map(_negate, parts))
        # With a NaN, `not a < b` does not mean `a >= b`.
        case Operation(function=function, operands=operands):
            if _compares_integers(condition) or function in (operator.eq, operator.ne):
                return Operation(expressions.NEGATED[function], *operands)
    return Operation(operator.not_, condition)
