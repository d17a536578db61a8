"""Symbolic numbers: expressions dressed as `torch.SymInt`, `SymFloat` and `SymBool`.

Those are the types that torch's C++ accepts in place of a number. Each holds a *node* that does
the work (PyTorch: `SymNode`). Their own operators only approximate Python's (`//` on floats is
the floor of a quotient), so the numbers that we hand out are subclasses with exact ones.
"""

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from minidynamo.tensors.expressions import MIRRORED, Expr, Function, Literal, Unbacked

if TYPE_CHECKING:
    from minidynamo.tensors.shape_env import ShapeEnv

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(number: Any) -> Expr:
    """The expression behind a number, as simple as the guards so far allow."""
    if isinstance(number, SYMBOLIC):
        return number.node.env.simplify(number.node.expr)
    return Literal(number)


def hint_of(number: Any) -> Any:
    """The value of a number in the call being traced. Asking adds no guard."""
    return number.node.expr.hint if isinstance(number, SYMBOLIC) else number


def is_unbacked(value: Any) -> bool:
    """Whether a number or an expression depends on the data of a tensor."""
    expr = value.node.expr if isinstance(value, SYMBOLIC) else value
    return isinstance(expr, Expr) and Unbacked in map(type, expr.symbols())


def specialize(number: Any) -> Any:
    """The value of a number, guarded to be the same in every call."""
    return number.node.env.specialize(number.node.expr) if isinstance(number, SYMBOLIC) else number


def simplified(number: Any) -> Any:
    """A plain number if the value is settled, and otherwise one of our exact subclasses."""
    return wrap(number.node.env, expression_of(number)) if isinstance(number, SYMBOLIC) else number


def wrap(env: "ShapeEnv", expr: Expr) -> Any:
    if isinstance(expr, Literal):
        return expr.hint
    return _CLASSES[type(expr.hint)](Node(env, expr))


def calculate(function: Function, *operands: Any) -> Any:
    """Apply a pure function of numbers, such as `math.sqrt`, without specializing its operands."""
    for operand in operands:
        if isinstance(operand, SYMBOLIC):
            env = operand.node.env
            if function is operator.pow and type(pow(*map(hint_of, operands))) is complex:
                return pow(*map(specialize, operands))
            return wrap(env, env.compute(function, *map(expression_of, operands)))
    return function(*operands)


def _forward(function: Function) -> Function:
    def method(*operands: Any) -> Any:
        if all(isinstance(each, (int, float, *SYMBOLIC)) for each in operands):
            return calculate(function, *operands)
        if isinstance(operands[0], complex) or isinstance(operands[-1], complex):
            return function(*map(specialize, operands))
        return NotImplemented

    return method


def _reflected(function: Function) -> Function:
    method = _forward(function)
    return lambda self, other: method(other, self)


class _Exact:
    """Python's own arithmetic: each operator records the very function that Python would call."""

    def __bool__(self) -> bool:
        return specialize(self if isinstance(self, torch.SymBool) else self != 0)

    def __int__(self) -> int:
        return specialize(math.trunc(self))  # type: ignore[arg-type]

    def __float__(self) -> float:
        return float(specialize(self))

    def __pos__(self) -> Any:
        return calculate(int, self) if isinstance(self, torch.SymBool) else self

    def __invert__(self) -> Any:
        return NotImplemented if isinstance(self, torch.SymFloat) else -1 - +self

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __round__(self, digits: Any = None) -> Any:
        return calculate(round, self) if digits is None else calculate(round, self, digits)

    def __sym_float__(self) -> Any:
        return self if isinstance(self, torch.SymFloat) else calculate(float, self)


def _rounding(function: Function) -> Function:
    return lambda self: calculate(function, self) if isinstance(self, torch.SymFloat) else +self


_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
for _name in _ARITHMETIC.split():
    setattr(_Exact, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
    setattr(_Exact, f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")))
for _name in ["eq", "ne", "lt", "le", "gt", "ge", "neg"]:
    setattr(_Exact, f"__{_name}__", _forward(getattr(operator, _name)))
for _function in (math.trunc, math.floor, math.ceil):
    setattr(_Exact, f"__{_function.__name__}__", _rounding(_function))
setattr(_Exact, "__abs__", _forward(abs))  # noqa: B010
setattr(_Exact, "__hash__", None)  # noqa: B010


class SymInt(_Exact, torch.SymInt):
    pass


class SymFloat(_Exact, torch.SymFloat):
    pass


class SymBool(_Exact, torch.SymBool):
    def __index__(self) -> int:
        return int(specialize(self))


_CLASSES: dict[type, Callable[["Node"], Any]] = {int: SymInt, float: SymFloat, bool: SymBool}


class Node:
    """What torch calls when it computes with a symbolic number. The method names are torch's."""

    def __init__(self, env: "ShapeEnv", expr: Expr) -> None:
        self.env = env
        self.expr = expr
        self.hint = expr.hint

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def is_constant(self) -> bool:
        return isinstance(self.env.simplify(self.expr), Literal)

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def maybe_as_int(self) -> int | None:
        return self.hint if self.is_constant() else None

    def statically_known_true(self, *where: object) -> bool:
        return self.is_constant() and self.hint

    def clone(self) -> "Node":
        return self

    def sym_ite(self, then: "Node", otherwise: "Node") -> "Node":
        return then if self.guard_bool() else otherwise

    def wrap_int(self, value: Any) -> "Node":
        return Node(self.env, Literal(value))

    def guard_bool(self, *where: object) -> Any:
        return self.env.specialize(self.expr)

    def _graph_repr(self) -> str:
        return str(self.env.simplify(self.expr))

    wrap_float = wrap_bool = wrap_int
    guard_int = guard_float = int_ = bool_ = expect_true = guard_bool
    guard_size_oblivious = guard_or_false = guard_or_true = guard_bool
    str = __repr__ = _graph_repr


def _node_method(function: Function) -> Function:
    def method(*nodes: Node) -> Node:
        env = nodes[0].env
        return Node(env, env.compute(function, *(node.expr for node in nodes if node is not None)))

    return method


_NODE_METHODS: dict[Function, str] = {
    operator.truediv: "truediv int_truediv float_truediv",
    operator.floordiv: "floordiv int_floordiv",
    operator.pow: "pow float_pow pow_by_natural",
    operator.and_: "sym_and and_ bitwise_and",
    operator.or_: "sym_or or_ bitwise_or",
    operator.not_: "sym_not",
    math.sqrt: "sym_sqrt",
    max: "sym_max",
    min: "sym_min",
    float: "sym_float",
    **{each: each.__name__ for each in (abs, round, math.trunc, math.floor, math.ceil)},
    **{each: each.__name__ for each in (operator.add, operator.sub, operator.mul, operator.mod)},
    **{each: each.__name__ for each in (operator.neg, *MIRRORED)},
}
for _function, _names in _NODE_METHODS.items():
    for _name in _names.split():
        setattr(Node, _name, _node_method(_function))
