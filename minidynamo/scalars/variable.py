"""`x.item()`: a Python number that the graph computes.

It stays in the graph for as long as it is only computed with, stored or returned. Each step is a
node that calls Python's own function, so it has a double's precision, an int's range and Python's
exceptions. (As a float32 tensor, Adam's `1 - 0.999**step` would lose half of its digits.)
"""

import functools
import math
import operator
import types
from collections.abc import Iterable
from typing import Any

import torch

from minidynamo.scalars import checks, symbols
from minidynamo.tensors import Storage, expression_of, hint_of, torch_private
from minidynamo.tracer import numbers, operators, reading, registry, sequences, tensor_ops
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.kinds import SCALARS, PluginVariable
from minidynamo.tracer.torch_callables import C_METHODS
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, IntOrFloat, List, Number, Tensor, Variable

TENSOR = torch_private.TensorBase

# The class of what these give follows from the classes of their operands, but for `max` and `min`.
FUNCTIONS: set[Any] = {abs, float, int, max, min, round, sum, operator.abs, operator.neg}
FUNCTIONS |= {*operators.BINARY, *filter(callable, vars(math).values())}
METHODS = {f"__{x.__name__}__": x for x in (float, int, round, math.ceil, math.floor, math.trunc)}

NEVER_FAIL = {abs, max, min, math.isfinite, math.isinf, math.isnan, operator.abs, operator.neg}
NEVER_FAIL |= set(map(operators.function_of, operators.MIRRORED))
# A float that overflows becomes infinite, and an int grows.
NEVER_FAIL_ON_LIKE = {float, sum, operator.add, operator.sub, operator.mul}


class Scalar(PluginVariable):
    storage = Storage()

    def to_python(self, trace: Trace) -> Any:
        raise Unsupported(Break.TENSOR_DATA, "the value of a number from a tensor is needed")

    def truth(self, trace: Trace) -> bool:
        return operators.truth_of_data(trace, self)

    def get_attribute(self, trace: Trace, name: str) -> Variable:
        return self.to_python(trace)

    def record(
        self, trace: Trace, function: Any, args: list[Variable], kwargs: dict[str, Variable]
    ) -> Variable:
        if function in tensor_ops.FROM_DATA:
            return tensor_ops.record(trace, function, args, kwargs)
        return compute(trace, function, args) or self.to_python(trace)

    def binary(
        self, trace: Trace, name: str, left: Variable, right: Variable, in_place: bool
    ) -> Variable | None:
        other = right if self is left else left
        if isinstance(other, Tensor):
            symbolic = as_operand(trace, self, [other])
            operand = Number(symbolic, type(hint_of(symbolic)))
            left, right = (operand, right) if self is left else (left, operand)
            return operators.binary(trace, name, left, right, in_place)
        result = compute(trace, operators.function_of(name), [left, right]) or self.to_python(trace)
        if name in ("add", "sub"):
            result.counted_from = left.counted_from or left
        return result


def as_operand(trace: Trace, scalar: Any, others: Iterable[Tensor]) -> Any:
    """Its symbol. Beside a tensor of floats it is all one whether it is an int."""
    if scalar.cls not in (int, float):
        has_floats = any(each.fake.dtype.is_floating_point for each in others)
        scalar = compute(trace, float, [scalar]) if has_floats else scalar.to_python(trace)
    return scalar.fake


def new_scalar(trace: Trace, cls: type, target: Any, args: Any, may_fail: bool) -> Scalar:
    symbolic = symbols.new_symbol(trace, float if cls is IntOrFloat else cls)
    scalar = Scalar(cls, symbolic)
    scalar.node = checks.add_node(trace, target, args, symbolic, may_fail)
    trace.graph.number_nodes[expression_of(symbolic)] = scalar.node
    trace.graph.after_each_op[Scalar] = functools.partial(checks.check_ranges, trace)
    return scalar


def can_read_in(trace: Trace) -> bool:
    """A foreign backend may be unable to run such a node, so it gets one only under `fullgraph`."""
    options = trace.options
    return (options.fullgraph or not options.has_foreign_backend) and not trace.graph.parent


def can_read(trace: Trace, value: Variable) -> bool:
    if not can_read_in(trace) or not isinstance(value, Tensor) or value.fake.dtype.is_complex:
        return False
    return value.fake.numel() == 1 and value.fake.dtype is not torch.uint64


@registry.model(TENSOR.item)
def item(trace: Trace, tensor: Variable, /) -> Scalar:
    tensor = reading.read(trace, tensor)
    if not can_read(trace, tensor):
        raise Unsupported(Break.TENSOR_DATA, "item() reads the data of a tensor")
    assert isinstance(tensor, Tensor)
    numbers.collect_guards(trace)
    trace.note_progress()
    dtype = tensor.fake.dtype
    cls = float if dtype.is_floating_point else bool if dtype is torch.bool else int
    return new_scalar(trace, cls, "item", (trace.graph.node_of(tensor),), may_fail=False)


def read_factor(trace: Trace, op: Any, kwargs: dict[str, Variable]) -> dict[str, Variable]:
    """A factor may be given as a tensor, as a learning rate may. torch then calls `item()`."""
    name = "value" if "addc" in tensor_ops.name_of(op) else "alpha"
    factor = reading.read(trace, kwargs.get(name, NONE))
    is_plain = isinstance(factor, Tensor) and not (factor.fake.dim() or factor.fake.requires_grad)
    is_in_c = type(op) in (*C_METHODS, types.BuiltinFunctionType)
    return kwargs | {name: item(trace, factor)} if is_plain and is_in_c else kwargs


@registry.model_of_each(torch.allclose, torch.equal, *registry.methods(TENSOR, "allclose equal"))
def compare(function: Any, trace: Trace, /, *args: Variable, **kwargs: Variable) -> Variable:
    """Each is an op on the elements, an `all` and an `item`."""
    first, second = (reading.read(trace, each) for each in (*args, NONE, NONE)[:2])
    is_alike = isinstance(first, Tensor) and isinstance(second, Tensor)
    if is_alike and function.__name__ == "equal":
        is_alike = (first.fake.shape, first.fake.dtype) == (second.fake.shape, second.fake.dtype)
    if not is_alike or not can_read_in(trace):
        raise Unsupported(Break.TENSOR_DATA, f"{function.__name__}() reads the data of tensors")
    op = torch.eq if function.__name__ == "equal" else torch.isclose
    elements = tensor_ops.record(trace, op, list(args), kwargs)
    return item(trace, tensor_ops.record(trace, torch.all, [elements], {}))


def compute(trace: Trace, function: Any, args: list[Variable]) -> Scalar | None:
    """A node for a function of numbers, one of which is from a tensor. None for any other call."""
    if type(function) in C_METHODS:
        function = METHODS.get(function.__name__)
    if function not in FUNCTIONS:
        return None
    operands = [reading.read(trace, each) for each in args]
    if function is sum and isinstance(terms := operands.pop(0), List):
        operands[:0] = [reading.read(trace, each) for each in sequences.items_of(trace, terms)]
    others = [each for each in operands if not isinstance(each, Scalar)]
    if len(others) == len(operands) or not all(map(numbers.is_number, others)):
        return None
    if function is operator.pow and not (function := real_power(*operands)):
        return None
    if not (cls := class_of_result(function, operands)):
        return None
    nodes = [node_of(trace, each) for each in operands]
    arguments = (nodes[:-1], nodes[-1]) if function is sum else nodes
    return new_scalar(trace, cls, function, arguments, may_fail(function, operands))


def node_of(trace: Trace, operand: Any) -> Any:
    if isinstance(operand, Constant):
        return operand.real
    return trace.graph.node_of_number(operand.fake if type(operand) is Scalar else operand.symbolic)


def real_power(base: Any, exponent: Any) -> Any:
    """`2 ** -1` is a float and `(-2) ** 0.5` complex. `math.pow` raises on the second instead."""
    if float in (base.cls, exponent.cls):
        return math.pow
    return pow if isinstance(exponent, Constant) and exponent.real >= 0 else None


def class_of_result(function: Any, operands: list[Any]) -> type | None:
    """Found by trying it on ones. None if that fails, or gives anything but a number."""
    if function in (max, min) and len(operands) > 1:
        classes = {each.cls for each in operands}
    else:
        choices = [examples_of(each) for each in operands]
        apply = (lambda *terms: sum(terms)) if function is sum else function
        ends = ([each[end] for each in choices] for end in (0, -1))
        try:
            classes = {type(apply(*examples)) for examples in ends}
        except (ArithmeticError, TypeError, ValueError):
            return None
    if len(classes) == 1 and classes <= {int, float, bool}:
        return classes.pop()
    return IntOrFloat if classes <= {int, float, IntOrFloat} else None


def examples_of(operand: Any) -> list[Any]:
    if operand.cls is IntOrFloat:
        return [1, 1.0]
    if isinstance(operand, Scalar):
        return [operand.cls(1)]
    return [operand.real if isinstance(operand, Constant) else hint_of(operand.symbolic)]


def may_fail(function: Any, operands: list[Any]) -> bool:
    """Only an int of more than 300 digits fails to become a float."""

    def is_like_a_float(each: Any) -> bool:
        is_small = isinstance(each, Constant) and abs(each.real) < 2**64
        return is_small or each.cls in (float, bool)

    are_floats = all(map(is_like_a_float, operands))
    if function is operator.truediv:
        return not (are_floats and isinstance(operands[1], Constant))
    if function in NEVER_FAIL_ON_LIKE:
        return not (are_floats or (function is not float and {x.cls for x in operands} == {int}))
    return function not in NEVER_FAIL


SCALARS.update(folds=compute, item=item, operands=as_operand, factors=read_factor)
