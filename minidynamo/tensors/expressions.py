"""Expressions over symbolic numbers, and the algebra that keeps them simple.

Integer sums and products are kept as polynomials in one normal form, so that `a * (b + 1)` and
`a + b * a` are the same expression and most questions about sizes answer themselves. Floats are
never rearranged, because that would change their rounding. PyTorch uses sympy for this.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
Monomial = tuple["Expr", ...]
Terms = dict[Monomial, int]
Printed = tuple[str, int]
"""An expression, and the precedence of its outermost operator."""

# Products are multiplied out only up to this many terms: their number can grow exponentially.
_MOST_TERMS = 64

# For each comparison: its sign, the same with its operands swapped, and its opposite.
COMPARISONS: dict[Function, tuple[str, Function, Function]] = {
    operator.eq: ("==", operator.eq, operator.ne),
    operator.ne: ("!=", operator.ne, operator.eq),
    operator.lt: ("<", operator.gt, operator.ge),
    operator.le: ("<=", operator.ge, operator.gt),
    operator.gt: (">", operator.lt, operator.le),
    operator.ge: (">=", operator.le, operator.lt),
}
MIRRORED = {function: mirrored for function, (_, mirrored, _) in COMPARISONS.items()}
NEGATED = {function: opposite for function, (_, _, opposite) in COMPARISONS.items()}
_LEVELS: tuple[dict[Function, str], ...] = (  # Those that bind least come first.
    {function: sign for function, (sign, _, _) in COMPARISONS.items()},
    {operator.or_: "|"},
    {operator.xor: "^"},
    {operator.and_: "&"},
    {operator.lshift: "<<", operator.rshift: ">>"},
    {operator.add: "+", operator.sub: "-"},
    {operator.mul: "*", operator.truediv: "/", operator.floordiv: "//", operator.mod: "%"},
    {},  # A unary minus.
    {operator.pow: "**"},
)
INFIX = {function: sign for level in _LEVELS for function, sign in level.items()}
PRECEDENCE = {sign: rank for rank, level in enumerate(_LEVELS, 1) for sign in level.values()}
COMPARISON, UNARY, POWER, ATOM = 1, 8, 9, 10


def _arithmetic(function: Function, reflected: bool = False) -> Callable[[Any, Any], "int | Expr"]:
    def method(self: "Expr", other: Any) -> "int | Expr":
        if not isinstance(other, int | Expr):
            return NotImplemented
        operands = self, other if isinstance(other, Expr) else Literal(other)
        return build(function, *(operands[::-1] if reflected else operands)).plain()

    return method


class Expr:
    """An immutable expression. Two are equal when they print the same.

    Its operators add no guards, so code generation computes sizes with them.
    """

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, reflected=True)

    def __init__(self, source: str, hint: Any, precedence: int = ATOM, depth: int = 0) -> None:
        self.source = source
        self.hint = hint  # The value in the call being traced. Its type is the expression's.
        self.precedence = precedence
        self.depth = depth
        self.known_bounds: tuple[float, float] | None = None

    def evaluate(
        self, symbol: Callable[[str], Any], apply: Function, known: dict["Expr", Any] | None = None
    ) -> Any:
        """Fold the expression: `symbol(name)` at each symbol, `apply(f, *operands)` above them.

        A part that occurs twice is folded once, as is one that is `known` from an earlier call.
        """
        known = {} if known is None else known
        match self:
            case Symbol(name=name):
                return symbol(name)
            case Operation(function=function, operands=operands):
                if self not in known:
                    values = [each.evaluate(symbol, apply, known) for each in operands]
                    known[self] = apply(function, *values)
                return known[self]
        return self.hint

    def symbols(self) -> list["Symbol"]:
        if isinstance(self, Operation):
            return [symbol for operand in self.operands for symbol in operand.symbols()]
        return [self] if isinstance(self, Symbol) else []

    def plain(self) -> Any:
        return self.hint if isinstance(self, Literal) else self

    def __neg__(self) -> "int | Expr":
        return 0 - self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.source == other.source

    def __hash__(self) -> int:
        return hash(self.source)

    def __repr__(self) -> str:
        return self.source


class Literal(Expr):
    def __init__(self, value: int | float) -> None:
        finite = isinstance(value, int) or math.isfinite(value)
        source = repr(value) if finite else f"float('{value}')"
        super().__init__(source, value, UNARY if source.startswith("-") else ATOM)


class Symbol(Expr):
    def __init__(self, name: str, hint: int | float, is_size: bool) -> None:
        super().__init__(name, hint)
        self.name = name
        self.is_size = is_size


class Unbacked(Symbol):
    """A number that a graph reads from a tensor. Its hint is made up, so nothing may be guarded."""


class Operation(Expr):
    """A Python function applied to operands, exactly as written."""

    def __init__(self, function: Function, *operands: Expr) -> None:
        self.function = function
        self.operands = operands
        source, precedence = printed_call(function, operands)
        hint = function(*(operand.hint for operand in operands))
        super().__init__(source, hint, precedence, 1 + max(each.depth for each in operands))


class Polynomial(Operation):
    """A sum of products of integers, which remembers its coefficients. Made by `from_terms`."""

    terms: Terms


def printed_call(function: Function, operands: tuple[Expr, ...]) -> Printed:
    first, last = operands[0], operands[-1]
    left, right = (first.source, first.precedence), (last.source, last.precedence)
    if function in INFIX:
        return join(left, INFIX[function], right)
    if function is operator.neg:
        return f"-{bracket(left, ATOM)}", UNARY
    if function is operator.not_:
        return f"not {bracket(left, ATOM)}", 0
    module = "math." if function.__module__ == "math" else ""
    return f"{module}{function.__name__}({', '.join(map(str, operands))})", ATOM


def bracket(operand: Printed, at_least: int) -> str:
    text, precedence = operand
    return text if precedence >= at_least else f"({text})"


def join(left: Printed, sign: str, right: Printed) -> Printed:
    """`a - b - c` is `(a - b) - c`. The same is not so of `a < b < c`, or of `a ** b ** c`."""
    precedence = PRECEDENCE[sign]
    on_the_left = precedence + 1 if precedence in (COMPARISON, POWER) else precedence
    return f"{bracket(left, on_the_left)} {sign} {bracket(right, precedence + 1)}", precedence


# Polynomials


def terms_of(expr: Expr) -> Terms:
    if isinstance(expr, Polynomial):
        return expr.terms
    if isinstance(expr, Literal):
        return {(): expr.hint} if expr.hint else {}
    return {(expr,): 1}


def from_terms(terms: Terms) -> Expr:
    """The normal form: added terms first, those of highest degree first, the constant last."""
    total: Expr | None = None
    for monomial in sorted(terms, key=lambda each: (terms[each] < 0, _rank(each))):
        coefficient = terms[monomial] if total is None else abs(terms[monomial])
        factors = monomial if coefficient == 1 and monomial else (Literal(coefficient), *monomial)
        product = functools.reduce(functools.partial(Polynomial, operator.mul), factors)
        if total is None:
            total = product
        else:
            sign = operator.add if terms[monomial] > 0 else operator.sub
            total = Polynomial(sign, total, product)
    if isinstance(total, Polynomial):
        total.terms = terms
    return Literal(0) if total is None else total


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return -len(monomial), [factor.source for factor in monomial]


def add_terms(left: Terms, right: Terms, scale: int = 1) -> Terms:
    total = dict(left)
    for monomial, coefficient in right.items():
        total[monomial] = total.get(monomial, 0) + scale * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _multiply(left: Terms, right: Terms) -> Terms:
    total: Terms = {}
    for first, scale in left.items():
        for second, coefficient in right.items():
            monomial = tuple(sorted(first + second, key=str))
            total[monomial] = total.get(monomial, 0) + scale * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def substitute(terms: Terms, replace: Callable[[Expr], Expr]) -> Terms:
    """The polynomial with `replace(factor)` in the place of each factor."""
    total: Terms = {}
    for monomial, coefficient in terms.items():
        factors = (terms_of(replace(factor)) for factor in monomial)
        total = add_terms(total, functools.reduce(_multiply, factors, {(): coefficient}))
    return total


def _divide_exactly(dividend: Terms, divisor: Terms) -> Terms | None:
    """Long division. None if it leaves a remainder."""
    quotient: Terms = {}
    leading = min(divisor, key=_rank)
    while dividend:
        monomial = min(dividend, key=_rank)
        scale, remainder = divmod(dividend[monomial], divisor[leading])
        rest = list(monomial)
        for factor in leading:
            if factor not in rest:
                return None
            rest.remove(factor)
        if remainder:
            return None
        quotient[tuple(rest)] = scale
        dividend = add_terms(dividend, _multiply({tuple(rest): scale}, divisor), -1)
    return quotient


# What is known about an integer without asking


def bounds(expr: Expr) -> tuple[float, float]:
    """The least and greatest value of an integer expression, given that sizes are at least 2."""
    if expr.known_bounds is None:
        expr.known_bounds = _find_bounds(expr)
    return expr.known_bounds


def _find_bounds(expr: Expr) -> tuple[float, float]:
    match expr:
        case Literal():
            return expr.hint, expr.hint
        case Symbol(is_size=True):
            return 2, math.inf
        case Polynomial():
            return _bounds_of_terms(expr.terms)
        case Operation(operands=operands) if all(type(each.hint) is int for each in operands):
            lows, highs = zip(*map(bounds, operands), strict=True)
            if expr.function in (max, min):
                return expr.function(lows), expr.function(highs)
            if expr.function is operator.mod and lows[1] > 0:
                return 0, highs[1] - 1
            if expr.function is operator.floordiv and lows[0] >= 0 and lows[1] > 0:
                return int(lows[0] // highs[1]), math.inf
    return -math.inf, math.inf


def _bounds_of_terms(terms: Terms) -> tuple[float, float]:
    return _least(terms), -_least(add_terms({}, terms, -1))


def _least(terms: Terms) -> float:
    """Write each factor as its least value plus something that is not negative, and expand."""
    expanded: Terms = {}
    for monomial, coefficient in terms.items():
        product: Terms = {(): coefficient}
        for factor in monomial:
            low, high = bounds(factor)
            if len(monomial) == 1 and coefficient < 0 and high < math.inf:
                product = {(): coefficient * int(high)}
            elif low == -math.inf or len(product) > _MOST_TERMS:
                return -math.inf
            else:
                product = _multiply(product, {(factor,): 1, (): int(low)})
        for part, scale in product.items():
            expanded[part] = expanded.get(part, 0) + scale
    least = expanded.pop((), 0)
    return least if all(coefficient >= 0 for coefficient in expanded.values()) else -math.inf


def decide_within(function: Function, low: float, high: float, limit: int) -> bool | None:
    """The answer to `function(value, limit)` if it is the same for every value in the range."""
    answers = {function(value, limit) for value in (low, high, min(max(limit, low), high))}
    return answers.pop() if len(answers) == 1 else None


# Building expressions


def build(function: Function, *operands: Expr) -> Expr:
    """`function(*operands)`, simplified where that cannot change the value."""
    if all(isinstance(operand, Literal) for operand in operands):
        return Literal(function(*(operand.hint for operand in operands)))
    if all(type(operand.hint) is int for operand in operands):
        return _build_from_integers(function, *operands) or Operation(function, *operands)
    if function in (operator.and_, operator.or_) and all(type(e.hint) is bool for e in operands):
        for known, other in (operands, operands[::-1]):
            if isinstance(known, Literal):
                return other if known.hint == (function is operator.and_) else known
    return Operation(function, *operands)


def _build_from_integers(function: Function, *operands: Expr) -> Expr | None:
    left, right = terms_of(operands[0]), terms_of(operands[-1])
    match function:
        case operator.neg:
            return from_terms(add_terms({}, left, -1))
        case operator.add | operator.sub:
            return from_terms(add_terms(left, right, 1 if function is operator.add else -1))
        case operator.mul if (
            min(len(left), len(right)) < 2 or len(left) * len(right) <= _MOST_TERMS
        ):
            return from_terms(_multiply(left, right))
        case operator.floordiv | operator.mod if right:
            return _divide(function, *operands)
    if function in MIRRORED:
        return _compare(function, add_terms(left, right, -1))
    if function in (max, min):
        low, high = _bounds_of_terms(add_terms(left, right, -1))
        if low >= 0 or high <= 0:
            return operands[0] if (low >= 0) == (function is max) else operands[1]
    return None


def _divide(function: Function, dividend: Expr, divisor: Expr) -> Expr | None:
    terms = terms_of(dividend)
    exact = _divide_exactly(terms, terms_of(divisor))
    if exact is not None:
        return from_terms(exact if function is operator.floordiv else {})
    if not isinstance(divisor, Literal) or divisor.hint < 0:
        return None
    # Whole multiples of the divisor move out: (8*a + b + 9) // 4 is 2*a + 2 + (b + 1) // 4.
    step = divisor.hint
    whole = {key: each // step for key, each in terms.items() if not key or each % step == 0}
    rest = from_terms(add_terms(terms, whole, -step))
    if function is operator.mod:
        return rest if isinstance(rest, Literal) else Operation(function, rest, divisor)
    return from_terms(add_terms(whole, terms_of(_floor_divide(rest, step))))


def _floor_divide(dividend: Expr, step: int) -> Expr:
    if isinstance(dividend, Literal):
        return Literal(dividend.hint // step)
    terms = terms_of(dividend)
    match [(monomial, scale) for monomial, scale in terms.items() if monomial]:
        # (a // 2 + 1) // 2 is (a + 2) // 4, so a stack of strided layers does not nest.
        case [((Operation(function=operator.floordiv, operands=(inner, Literal(hint=by))),), 1)]:
            if by > 0:
                shifted = build(operator.add, inner, Literal(terms.get((), 0) * by))
                return build(operator.floordiv, shifted, Literal(by * step))
    return Operation(operator.floordiv, dividend, Literal(step))


def _compare(function: Function, difference: Terms) -> Expr:
    """`function(difference, 0)` with common factors cancelled and no minus sign on either side."""
    for factor in next(iter(difference), ()):
        if bounds(factor)[0] > 0:
            difference = _divide_exactly(difference, {(factor,): 1}) or difference
    constant = difference.get((), 0)
    # Slicing compares sizes with 2**63 - 1, which stands for "no end". No size gets near that.
    is_huge = abs(constant) >= 2**62 and _counts_elements(from_terms(difference | {(): 1}))
    if is_huge or not any(difference):
        return Literal(function(constant, 0))
    common = math.gcd(*difference.values())
    if difference[min(difference, key=_rank)] < 0:
        function, common = MIRRORED[function], -common
    difference = {monomial: each // common for monomial, each in difference.items()}
    answer = decide_within(function, *_bounds_of_terms(difference), 0)
    if answer is not None:
        return Literal(answer)
    left = {monomial: each for monomial, each in difference.items() if monomial and each > 0}
    return Operation(function, from_terms(left), from_terms(add_terms(left, difference, -1)))


def _counts_elements(expr: Expr) -> bool:
    """Whether it is made of sizes and small numbers, with no high power, as a tensor's size is."""
    match expr:
        case Symbol():
            return expr.is_size
        case Operation(function=operator.mul) if len(expr.symbols()) > len({*expr.symbols()}) + 1:
            return False
        case Operation() if expr.function not in (operator.pow, operator.lshift):
            return all(map(_counts_elements, expr.operands))
    return isinstance(expr, Literal) and abs(expr.hint) < 1 << 20
