"""Operators and truth, through the special methods that Python would call."""

import operator
from collections.abc import Callable
from typing import Any, TypeGuard

import torch

from minidynamo.tracer import (
    attributes,
    calls,
    data,
    iteration,
    kinds,
    numbers,
    objects,
    patches,
    reading,
    registry,
    sequences,
    tensor_ops,
    torch_callables,
)
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.kinds import PluginVariable
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NOT_IMPLEMENTED,
    Constant,
    Identity,
    Number,
    Object,
    Tensor,
    Tuple,
    Variable,
    new_tuple,
)

ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def function_of(name: str) -> Callable[..., Any]:
    return getattr(operator, f"__{name}__")


BINARY = {function_of(name): (name, False) for name in (*ARITHMETIC, *MIRRORED)}
"""For each function of the module `operator`, its name and whether it works in place."""
BINARY |= {function_of(f"i{name}"): (name, True) for name in ARITHMETIC}


def truth(trace: Trace, value: Variable) -> bool:
    """`bool(value)`"""
    value = reading.read(trace, value)
    if is_builtin_constant(value):
        return bool(value.real)
    if isinstance(value, Number):
        return numbers.truth(trace, value)
    if issubclass(value.cls, torch.Tensor):
        return truth_of_data(trace, value)
    if isinstance(value, PluginVariable):
        return value.truth(trace)
    if answer := calls.try_special(trace, value, "__bool__"):
        if reading.type_of(trace, answer) is not bool:
            raise unsupported("a __bool__ that does not return a bool")
        return truth(trace, answer)
    length = calls.try_special(trace, value, "__len__")
    return length is None or truth(trace, length)


def truth_of_data(trace: Trace, value: Variable) -> bool:
    decide = kinds.SCALARS.find("branches")
    if not decide or (answer := decide(trace, value)) is None:
        raise Unsupported(Break.DATA_BRANCH, "a branch depends on the data of a tensor")
    return answer


def is_builtin_constant(value: Variable) -> TypeGuard[Constant]:
    """Whether operators on it run no code of the user's, and so can be folded."""
    return isinstance(value, Constant) and (
        objects.is_immutable(value.cls)
        or value.cls in reading.GUARDED_BY_IDENTITY
        or value.cls.__module__ == "typing"
        or torch_callables.is_enum_member(value.real)
    )


def unary(trace: Trace, name: str, operand: Variable) -> Variable:
    operand, function = reading.read(trace, operand), function_of(name)
    if isinstance(operand, Tensor):
        return tensor_ops.record(trace, function, [operand], {})
    if isinstance(operand, PluginVariable):
        return operand.record(trace, function, [operand], {})
    if isinstance(operand, Number):
        result = numbers.operate(trace, function, operand)
        return result or data.fold(trace, function, [operand], {})
    return calls.call_special(trace, operand, f"__{name}__")


def binary(
    trace: Trace, name: str, left: Variable, right: Variable, in_place: bool = False
) -> Variable:
    """`left + right`, `left += right`, `left < right` and all the others, by name."""
    left, right = reading.read(trace, left), reading.read(trace, right)
    if not is_tensor_arithmetic(left, right):
        return python_binary(trace, name, left, right, in_place)
    if name == "pow" and not issubclass(left.cls, torch.Tensor):  # FX would print `-2 ** x`.
        return tensor_ops.record(trace, torch.Tensor.__rpow__, [right, left], {})
    if in_place and isinstance(left, Tensor) and name != "matmul":
        name = f"i{name}"
    return tensor_ops.record(trace, function_of(name), [left, right], {})


def python_binary(
    trace: Trace, name: str, left: Variable, right: Variable, in_place: bool
) -> Variable:
    function, operands = function_of(name), [left, right]
    for each in operands:
        if isinstance(each, PluginVariable):
            result = each.binary(trace, name, left, right, in_place)
            return result or ask_operands(trace, name, left, right, in_place)
    if numbers.is_number(left) and numbers.is_number(right):
        result = numbers.operate(trace, function, *operands)
        result = result or data.fold(trace, function, operands, {})
        if name in ("add", "sub"):
            result.counted_from = left.counted_from or left
        return result
    if all(is_builtin_constant(each) or isinstance(each, Number) for each in operands):
        if name in ("eq", "ne") and sum(map(is_numeric, operands)) == 1:
            return Constant(name == "ne")  # `n == "auto"` says nothing about n.
        return data.fold(trace, function, operands, {})
    if isinstance(left, Identity) and isinstance(right, Identity) and name in ("eq", "ne"):
        return Constant((left == right) == (name == "eq"))
    return ask_operands(trace, name, left, right, in_place)


def ask_operands(
    trace: Trace, name: str, left: Variable, right: Variable, in_place: bool
) -> Variable:
    """Python's protocol: try `__iadd__`, `__add__` and `__radd__`, until one does not decline."""
    attempts = [
        (left, f"__{name}__", right),
        (right, f"__{MIRRORED.get(name, 'r' + name)}__", left),
    ]
    if left.cls is right.cls and name not in MIRRORED:
        del attempts[1]
    elif goes_first(trace, right.cls, left.cls, attempts[1][1], name in MIRRORED):
        attempts.reverse()
    if in_place:
        attempts.insert(0, (left, f"__i{name}__", right))
    for owner, method, other in attempts:
        result = attempt(trace, owner, method, other)
        if result and not reading.is_same(trace, result, NOT_IMPLEMENTED):
            return result
    if name in ("eq", "ne"):
        return Constant(reading.is_same(trace, left, right) == (name == "eq"))
    reason = f"{left.cls.__name__} and {right.cls.__name__} have no operator {name}"
    raise Unsupported(Break.RAISES, reason)


def is_numeric(value: Variable) -> bool:
    return hasattr(value.cls, "__abs__")


def is_tensor_arithmetic(left: Variable, right: Variable) -> bool:
    other = right if isinstance(left, Tensor) else left
    if not isinstance(left, Tensor) and not isinstance(right, Tensor):
        return False
    is_number = isinstance(other, Number | Constant) and is_numeric(other)
    return is_number or issubclass(other.cls, torch.Tensor)


def goes_first(trace: Trace, right: type, left: type, reflected: str, compares: bool) -> bool:
    """A subclass on the right is asked before its base class on the left."""
    if right is left or not objects.is_subclass(trace, right, left):
        return False
    return compares or not objects.inherits(trace, right, reflected, left)


def attempt(trace: Trace, owner: Variable, name: str, other: Variable) -> Variable | None:
    """Call one special method, knowing which operands those written in C decline."""
    if isinstance(owner, Tensor) and not patches.is_foreign(objects.pinned(trace, owner.cls, name)):
        is_convertible = hasattr(other.cls, "__torch_function__") or hasattr(other.cls, "__array__")
        if is_convertible or issubclass(other.cls, int | float | complex | tuple | list):
            raise unsupported(f"an operator between a tensor and a {other.cls.__name__}")
        return None
    method = objects.class_constant(trace, owner.cls, name)
    if id(method) in registry.PURE and isinstance(other, Object):
        is_boxed = issubclass(other.cls, int | float | complex | str | bytes)
        takes_anything = issubclass(owner.cls, str | bytes) and name[-5:] in ("mod__", "mul__")
        if not is_boxed and not takes_anything and kinds.kind_of_class(owner.cls) is kinds.NO_KIND:
            return None
    return calls.try_special(trace, owner, name, other)


def equal(trace: Trace, left: Variable, right: Variable) -> bool:
    """How containers compare their items: the same object is equal to itself."""
    left, right = reading.read(trace, left), reading.read(trace, right)
    if isinstance(left, Constant) and left.cls in reading.GUARDED_BY_VALUE:
        has_identity = left.real != left.real  # Of these, only a NaN needs a guard on that.
    else:
        has_identity = isinstance(left, Constant | Object)
    is_same = has_identity and reading.is_same(trace, left, right)
    return is_same or truth(trace, binary(trace, "eq", left, right))


def get_item(trace: Trace, container: Variable, key: Variable) -> Variable:
    container = reading.read(trace, container)
    if isinstance(container, Tensor):
        return tensor_ops.record(trace, operator.getitem, [container, as_index(trace, key)], {})
    if isinstance(container, PluginVariable):
        return container.record(trace, operator.getitem, [container, key], {})
    if container.cls.__module__ == "typing" and isinstance(container, Constant):
        return data.fold(trace, operator.getitem, [container, key], {})  # `Optional[int]`
    if issubclass(container.cls, type):
        if not objects.class_attribute(trace, container.cls, "__getitem__"):  # `list[int]`
            subscript = attributes.get_attribute(trace, container, "__class_getitem__")
            return calls.call(trace, subscript, [key])
    return calls.call_special(trace, container, "__getitem__", key)


def set_item(trace: Trace, container: Variable, key: Variable, value: Variable) -> None:
    container = reading.read(trace, container)
    if isinstance(container, Tensor):
        tensor_ops.record(trace, operator.setitem, [container, as_index(trace, key), value], {})
    elif isinstance(container, PluginVariable):
        container.record(trace, operator.setitem, [container, key, value], {})
    else:
        calls.call_special(trace, container, "__setitem__", key, value)


def as_index(trace: Trace, key: Variable) -> Variable:
    """In the subscript of a tensor, torch converts another library's arrays."""
    key = reading.read(trace, key)
    if isinstance(key, Tuple) and key.cls is tuple:
        return new_tuple(as_index(trace, each) for each in sequences.items_of(trace, key))
    return key.as_index(trace) if isinstance(key, PluginVariable) else key


def contains(trace: Trace, container: Variable, item: Variable) -> bool:
    if answer := calls.try_special(trace, container, "__contains__", item):
        return truth(trace, answer)
    return any(equal(trace, each, item) for each in iteration.iterate(trace, container))
