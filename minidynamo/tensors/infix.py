"""Printing `a + b * c` with only the brackets that Python needs. Sizes and guards both do it."""

import operator
from collections.abc import Callable
from typing import Any

Spelled = tuple[str, int]
"""An expression, and the precedence of its outermost operator."""

INFIX: dict[Callable[..., Any], str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.and_: "&",
    operator.or_: "|",
    operator.xor: "^",
    operator.lshift: "<<",
    operator.rshift: ">>",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
COMPARISON, UNARY, POWER, ATOM = 1, 8, 9, 10
PRECEDENCE = {
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), COMPARISON),
    **{"|": 2, "^": 3, "&": 4, "<<": 5, ">>": 5, "+": 6, "-": 6},
    **{"*": 7, "/": 7, "//": 7, "%": 7, "**": POWER},
}


def bracket(operand: Spelled, at_least: int) -> str:
    text, precedence = operand
    return text if precedence >= at_least else f"({text})"


def join(left: Spelled, sign: str, right: Spelled) -> Spelled:
    """`a - b - c` is `(a - b) - c`. The same is not so of `a < b < c`, or of `a ** b ** c`."""
    precedence = PRECEDENCE[sign]
    on_the_left = precedence + 1 if precedence in (COMPARISON, POWER) else precedence
    return f"{bracket(left, on_the_left)} {sign} {bracket(right, precedence + 1)}", precedence
