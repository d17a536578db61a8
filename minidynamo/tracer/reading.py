"""Reading is guarding: the one place where a real value becomes a symbolic one.

A value from outside starts `Lazy`, and may be passed along, stored and returned that way. `read`
looks at it, and records the guard under which it will look the same. Dynamo: `VariableBuilder`.
"""

import collections
import enum
import re
import types
from typing import Any

import torch

from minidynamo import markers
from minidynamo._runtime import MISSING
from minidynamo.guards.checks import Check, Distinct, Equal, Same, has_type, is_exactly
from minidynamo.guards.sources import Apply, Known, Source
from minidynamo.tracer import kinds, numbers, registry, tensor_inputs, torch_callables
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Constant,
    Dict,
    Identity,
    IntOrFloat,
    Lazy,
    List,
    Number,
    Object,
    Set,
    Tuple,
    Variable,
)

TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
GUARDED_BY_VALUE = frozenset({int, float, str, bytes, torch.device})
GUARDED_BY_TEXT = frozenset({complex, range, torch.finfo, torch.iinfo})
GUARDED_BY_IDENTITY = frozenset(
    {
        *(bool, types.NoneType, types.EllipsisType, types.NotImplementedType, types.CodeType),
        *(types.MethodDescriptorType, types.ClassMethodDescriptorType, types.WrapperDescriptorType),
        *(types.MemberDescriptorType, types.GetSetDescriptorType, types.BuiltinFunctionType),
        TUPLE_FIELD,
        *(types.UnionType, types.GenericAlias, re.Pattern, re.Match),
        *(torch.dtype, torch.layout, torch.memory_format),
    }
)
CONSTANT_CLASSES = GUARDED_BY_VALUE | GUARDED_BY_TEXT | GUARDED_BY_IDENTITY
OUR_CLASSES = CONSTANT_CLASSES | {torch.Tensor, torch.nn.Parameter}
"""No plug-in is asked about these."""
CONTAINERS: tuple[tuple[Any, type[Object]], ...] = (
    (tuple, Tuple),
    (list, List),
    (dict, Dict),
    (set | frozenset, Set),
)
BOUND_BUILTINS = (types.BuiltinMethodType, types.MethodWrapperType)


def read(trace: Trace, value: Variable) -> Any:
    """The value itself, or for a lazy one, what it turns out to be."""
    if type(value) is not Lazy:
        return value
    if value.known is None:
        value.known = look_at(trace, value.real, value.source)
    return value.known


def look_at(trace: Trace, real: Any, source: Source) -> Variable:
    """A number may become a symbol, what cannot change is a constant, and all else an object."""
    cls = type(real)
    if cls in (int, float) and (number := numbers.read_number(trace, real, source)):
        return number
    if cls is str:
        numbers.refuse_if_it_keeps_changing(trace, source.name, real)
    if cls not in OUR_CLASSES and (read_kind := kinds.kind_of(real).read):
        if variable := read_kind(trace, real, source):
            return variable
    if not is_constant(real):
        return look_at_object(trace, real, source)
    trace.guard(constant_check(real, source))
    return Constant(real, source)


def look_at_object(trace: Trace, real: Any, source: Source) -> Object:
    if seen := trace.objects.get(id(real)):
        assert seen.source
        trace.guard(Same(source, seen.source))
        return seen
    cls = type(real)
    if not source.has_fixed_type:
        trace.guard(has_type(source, cls))
    if issubclass(cls, torch.Tensor):
        value = tensor_inputs.read_tensor(trace, real, source)
    else:
        make = next((make for base, make in CONTAINERS if issubclass(cls, base)), Object)
        value = make(cls, source, real)
    if cls in BOUND_BUILTINS:
        trace.guard(is_exactly(Apply(unbound, source), unbound(real)))
        value.fields["__func__"] = Constant(unbound(real))
    if not isinstance(value, Tuple):  # Equal tuples are often one object, by chance.
        trace.objects[id(real)] = value
    return value


def is_constant(real: Any) -> bool:
    """Whether the object is immutable, or else is known by its identity, as a class is."""
    cls = type(real)
    if cls in BOUND_BUILTINS:
        return unbound(real) is None
    return cls in CONSTANT_CLASSES if cls in OUR_CLASSES else is_other_constant(real)


def is_other_constant(real: Any) -> bool:
    cls = type(real)
    if kinds.kind_of(real).check or registry.knows(real) or id(real) in markers.allowed_in_graph:
        return True
    if cls.__module__ == "typing" or issubclass(cls, type | enum.Enum):
        return True
    return torch_callables.is_op(real) or torch_callables.is_enum_member(real)


def constant_check(real: Any, source: Source) -> Check:
    cls = type(real)
    if cls not in OUR_CLASSES and (check := kinds.kind_of_class(cls).check):
        return check(real, source)
    if cls in GUARDED_BY_VALUE:
        return Equal(source, real)
    if cls in GUARDED_BY_TEXT:
        return Equal(Apply(exact_text, source), exact_text(real))
    return is_exactly(source, real)


def exact_text(real: Any) -> str | None:
    return repr(real) if type(real) in GUARDED_BY_TEXT else None


def unbound(method: Any) -> Any:
    """`list.append` for `[].append`. None for a builtin that is not a method of anything."""
    owner = method.__self__
    for cls in (type(owner), owner) if issubclass(type(owner), type) else (type(owner),):
        for base in cls.__mro__:
            descriptor: Any = base.__dict__.get(method.__name__)
            match type(descriptor):
                case types.MethodDescriptorType | types.WrapperDescriptorType if cls is not owner:
                    return descriptor if descriptor.__get__(owner) == method else None
                case types.ClassMethodDescriptorType if cls is owner:
                    return descriptor
    return None


def outside(real: Any, source: Source) -> Variable | None:
    """A lazy value for what a source gave, or None if it gave MISSING."""
    return None if real is MISSING else Lazy(real, source)


def type_of(trace: Trace, value: Variable) -> type:
    """The class of a value. For a lazy one, nothing else about it is guarded."""
    if not isinstance(value, Lazy):
        if value.cls is IntOrFloat:
            raise Unsupported(Break.TENSOR_DATA, "the type of a number depends on a tensor's data")
        return value.cls
    if value.known is None:
        trace.guard(has_type(value.source, type(value.real)))
    return type(value.real)


def is_same(trace: Trace, left: Variable, right: Variable) -> bool:
    """`left is right`. For a lazy value, nothing but the answer is guarded."""
    left, right = (getattr(each, "known", None) or each for each in (left, right))
    if left is right:
        return True
    if isinstance(left, Constant) and not isinstance(right, Constant):
        left, right = right, left
    if isinstance(right, Constant) and isinstance(left, Number | Identity | Object):
        if right.cls is not left.cls or isinstance(left, Object):
            return False
    if isinstance(left, Number | Identity) or isinstance(right, Number | Identity):
        left, right = (numbers.specialize(trace, each) for each in (left, right))

    sources = [each.source for each in (left, right)]
    for index, each in enumerate((left, right)):
        if isinstance(each, Constant) and not (each.source and each.cls in GUARDED_BY_VALUE):
            sources[index] = Known(each.real)
    first, second = sources
    if first is None or second is None:
        (left if first is None else right).need_original()
        return False  # What the traced code made is nothing else.
    same: bool = left.real is right.real  # type: ignore[attr-defined]
    if not (isinstance(first, Known) and isinstance(second, Known)):
        trace.guard((Same if same else Distinct)(first, second))
    return same


def is_none(trace: Trace, value: Variable) -> bool:
    return is_same(trace, value, Constant(None))
