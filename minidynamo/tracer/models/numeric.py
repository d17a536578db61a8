"""Numbers, strings and other immutable builtins: their methods are pure, and simply run."""

import types
from typing import Any

import torch

from minidynamo.tracer import registry
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import methods, model, model_of_each, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Iterator, Variable, new_object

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


@model_of_each(*methods((str, bytes, range), "__iter__ __reversed__"))
def iterate(method: Any, trace: Trace, constant: Constant, /) -> Variable:
    items = method(constant.real)
    return Iterator(type(items), map(Constant, items))


@model(slice)
def new_slice(trace: Trace, first: Variable, /, *rest: Variable) -> Variable:
    start, stop, *step = (first, *rest) if rest else (NONE, first)
    if len(step) > 1:
        raise Unsupported(Break.RAISES, "slice() takes at most three arguments")
    return new_object(slice, start=start, stop=stop, step=step[0] if step else NONE)
