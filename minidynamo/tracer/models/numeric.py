"""Numbers, strings and other immutable builtins: their methods are pure, and simply run."""

import math
import operator
import types
from typing import Any

import torch

from minidynamo.tracer import calls, data, numbers, reading, registry
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import methods, model, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Iterator, Number, Object, Variable, new_object

IMMUTABLE = (
    *(bool, int, float, complex, str, bytes, range, types.NoneType),
    *(torch.dtype, torch.device, torch.finfo, torch.iinfo),
)
METHOD_TYPES = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
NOT_PURE = {"__getattribute__", "__setattr__", "__enter__", "__exit__", "dump", "tofile"}


def register_immutable(*classes: type) -> None:
    for cls in classes:
        for name, method in vars(cls).items():
            if isinstance(method, METHOD_TYPES) and name not in NOT_PURE:
                if id(method) not in registry.MODELS:
                    pure(method)


register_immutable(*IMMUTABLE)
pure(range, complex, slice.indices, torch.device, torch.finfo, torch.iinfo)


def register_conversion(function: Any, special_methods: str, symbolic: Any = None) -> None:
    """A function of numbers, which asks other objects for one of its special methods."""

    @model(function)
    def convert(trace: Trace, /, *args: Variable, **kwargs: Variable) -> Variable:
        operands = [reading.read(trace, each) for each in args]
        if operands and isinstance(first := operands[0], Object):
            if issubclass(first.cls, torch.Tensor):
                reason = f"{function.__name__}() reads the data of a tensor"
                raise Unsupported(Break.TENSOR_DATA, reason)
            for name in special_methods.split():
                if result := calls.try_special(trace, first, name, *operands[1:], **kwargs):
                    return result
        if len(operands) == 1 and isinstance(operands[0], Number) and not kwargs:
            if operands[0].cls is (int if function is operator.index else function):
                return operands[0]
        result = None if kwargs else numbers.operate(trace, symbolic or function, *operands)
        return result or data.fold(trace, function, operands, kwargs)


register_conversion(int, "__int__ __index__", math.trunc)
register_conversion(float, "__float__")
register_conversion(operator.index, "__index__")


@model(*methods((str, bytes, range), "__iter__"))
def iterate_constant(trace: Trace, constant: Constant, /) -> Variable:
    items = iter(constant.real)
    return Iterator(type(items), map(Constant, items))


@model(slice)
def new_slice(trace: Trace, first: Variable, /, *rest: Variable) -> Variable:
    start, stop, *step = (first, *rest) if rest else (NONE, first)
    if len(step) > 1:
        raise Unsupported(Break.RAISES, "slice() takes at most three arguments")
    return new_object(slice, start=start, stop=stop, step=step[0] if step else NONE)
