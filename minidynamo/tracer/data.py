"""Plain data: converting between symbolic values and real ones, and folding pure calls on them."""

import types
from collections.abc import Callable
from typing import Any

import numpy
import torch

from minidynamo.tensors import hint_of
from minidynamo.tracer import exceptions, mappings, numbers, objects, reading, sequences
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.kinds import SCALARS, SETS, PluginVariable
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NONE,
    Constant,
    Dict,
    Identity,
    Number,
    Object,
    Sequence,
    Set,
    Variable,
    new_dict,
    new_list,
    new_object,
    new_tuple,
)

SLICE_PARTS = ("start", "stop", "step")
# Pure functions raise these about their arguments, and would do so again at run time.
EXPECTED_ERRORS = (TypeError, ValueError, KeyError, IndexError, ZeroDivisionError, OverflowError)


def to_python(trace: Trace, value: Variable) -> Any:
    """A real copy of a value that is made of constants. Anything else is a graph break."""
    value = reading.read(trace, value)
    if type(value) is Constant:
        return value.real
    match value:
        case Number() | Identity():
            return to_python(trace, numbers.specialize(trace, value))
        case PluginVariable():
            return value.to_python(trace)
        case Sequence() if value.cls in (tuple, list, torch.Size):
            return value.cls(to_python(trace, item) for item in sequences.items_of(trace, value))
        case Dict() if value.cls is dict:
            pairs = mappings.entries_of(trace, value).values()
            return {to_python(trace, key): to_python(trace, item) for key, item in pairs}
        case Set() if value.cls in (set, frozenset) and (items_of := SETS.find("items")):
            return value.cls(to_python(trace, item) for item in items_of(trace, value))
        case Object() if value.cls is slice:
            parts = (objects.field(trace, value, part) or NONE for part in SLICE_PARTS)
            return slice(*(to_python(trace, part) for part in parts))
    if issubclass(value.cls, torch.Tensor):
        raise Unsupported(Break.TENSOR_DATA, "the data of a tensor is needed as a Python value")
    raise unsupported(f"passing a {value.cls.__name__} to a function written in C")


def from_python(real: Any) -> Variable:
    """The value for real data that nothing else can see or change."""
    cls = type(real)
    if cls in (str, int, bool, float):
        return Constant(real)
    if isinstance(real, Variable):
        return real
    if real is None:
        return NONE
    if hint_of(real) is not real:
        return numbers.number_value(real)
    if cls is tuple or cls is torch.Size:
        return new_tuple(map(from_python, real), cls)
    if cls is list:
        return new_list(map(from_python, real))
    if cls is dict:
        made = new_dict()
        made.entries = {key: (from_python(key), from_python(item)) for key, item in real.items()}
        return made
    if cls in (set, frozenset) and (make := SETS.find("makes")):
        return make(real)
    if cls is slice:
        return new_object(slice, **{part: from_python(getattr(real, part)) for part in SLICE_PARTS})
    if reading.is_constant(real) or cls is types.FunctionType:
        return Constant(real)
    raise unsupported(f"a {cls.__name__} made by a function written in C")


def fold(
    trace: Trace, function: Callable[..., Any], args: list[Variable], kwargs: dict[str, Variable]
) -> Variable:
    """Call a pure function now. The guards on its arguments make the result a constant."""
    if trace.fake_mode.shape_env.unbacked and not kwargs:
        if recorded := SCALARS["folds"](trace, function, args):
            return recorded
    real_args = [to_python(trace, value) for value in args]
    real_kwargs = {name: to_python(trace, value) for name, value in kwargs.items()}
    return from_python(run(trace, function, *real_args, **real_kwargs))


def run(trace: Trace, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function of CPython's, and raise its error in the traced program."""
    try:
        with numpy.errstate(all="raise"):  # A warning must come from each call, not from the trace.
            return function(*args, **kwargs)
    except Exception as error:
        if type(error) in EXPECTED_ERRORS:
            raise exceptions.error(trace, type(error), *error.args) from None
        name = getattr(function, "__name__", "a builtin")
        raise unsupported(f"the {type(error).__name__} that {name} raises") from None
