"""The marks that torch's own functions leave on tensors and functions (Dynamo: `decorators.py`)."""

import contextlib
import functools
import types
from typing import Any

import torch
from torch.fx.node import map_aggregate

from minidynamo import markers, plugins
from minidynamo.cache.skip_rules import is_library
from minidynamo.cpython.generated import identifier
from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Known, Source
from minidynamo.tensors import torch_private
from minidynamo.tracer import calls, data, numbers, reading, registry, tensor_ops
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Lazy, Object, Tensor, Variable


def marked_dimensions(tensor: torch.Tensor) -> dict[int, bool]:
    """For each dimension that has a mark, whether it is dynamic. That overrules `dynamic=`."""
    kinds = {torch_private.STATIC_MARK: False} | dict.fromkeys(torch_private.DYNAMIC_MARKS, True)
    return {
        dim + tensor.dim() if dim < 0 else dim: is_dynamic
        for mark, is_dynamic in kinds.items()
        for dim in getattr(tensor, mark, ())
    }


def adopt_marks(function: types.FunctionType) -> None:
    """Enter a function that the tracer has met in our own tables, as its marks say."""
    if id(function) in registry.TARGETS:
        return
    if function is torch_private.dynamo_global("decorators", "mark_static"):
        registry.model(function)(mark_static)
    elif is_library(function.__code__.co_filename):
        return  # What torch has marked of its own must trace alike with and without Dynamo.
    elif getattr(function, torch_private.CONSTANT_MARK, False):
        registry.model(function)(functools.partial(constant_result, function))
    elif id(function) in torch_private.ids_allowed_in_graph():
        registry.model(markers.allow_in_graph(function))(functools.partial(as_one_node, function))


plugins.TORCH_CONTROLS.update(dimensions=marked_dimensions, functions=adopt_marks)


def mark_static(trace: Trace, /, t: Tensor, index: Variable = NONE) -> None:
    """In traced code, it fixes the sizes there and then."""
    dims, shape = data.to_python(trace, index), t.fake.shape
    for dim in range(len(shape)) if dims is None else [dims] if type(dims) is int else dims:
        with contextlib.suppress(IndexError):  # Uncompiled, it takes any number.
            numbers.specialize(trace, numbers.number_value(shape[dim]))


def as_one_node(
    function: types.FunctionType, trace: Trace, /, *args: Variable, **kwargs: Variable
) -> Variable:
    """`allow_in_graph`. Dynamo's nodes also take and give dicts and the like. Ours do not, so such
    a call is traced into, as it would be without the mark."""
    if fits_a_node(function, trace, args, kwargs):
        return tensor_ops.record(trace, function, list(args), kwargs)
    guarded = reading.look_at_object(trace, function, Known(function))
    return calls.inline(trace, guarded, list(args), kwargs)


def fits_a_node(function: types.FunctionType, trace: Trace, args: Any, kwargs: Any) -> bool:
    """A trial on copies of the fakes, since an in-place op may change a layout."""

    def copy_of(value: Any) -> Any:
        return trace.fake_mode.from_real(value) if isinstance(value, torch.Tensor) else value

    def fake(value: Variable) -> Any:
        return map_aggregate(tensor_ops.Arguments(trace, function).fake(value), copy_of)

    try:
        fakes = tuple(map(fake, args)), {name: fake(each) for name, each in kwargs.items()}
        result, _ = tensor_ops.run_on_fakes(trace, function, *fakes)
    except Unsupported:
        return False
    results = result if type(result) in (tuple, list) else [result]
    return all(isinstance(each, torch.Tensor) for each in results)


def constant_result(
    function: types.FunctionType, trace: Trace, /, *args: Variable, **kwargs: Variable
) -> Variable:
    """`assume_constant_result`: the function runs now, on real arguments, and not again."""
    real_args = [real_argument(trace, each) for each in args]
    real_kwargs = {name: real_argument(trace, each) for name, each in kwargs.items()}
    try:
        result = function(*real_args, **real_kwargs)
    except Exception as error:  # At the break it runs again, and raises in the right place.
        raise Unsupported(Break.RAISES, f"{function.__name__}() raises {error!r}") from None
    try:
        return data.from_python(result)
    except Unsupported:  # It is or holds a tensor or another object, and so is read like an input.
        return Lazy(result, KeptResult(function, result))


def real_argument(trace: Trace, value: Variable) -> Any:
    """Plain data is guarded by value, and other objects by identity, but a tensor's data is not."""
    known = reading.read(trace, value)
    if isinstance(known, Tensor) and known.source and not trace.graph.written_inputs:
        return known.real
    if type(known) is Object and known.source:
        trace.guard(is_exactly(known.source, known.real))
        return known.real
    return data.to_python(trace, known)


class KeptResult(Source):
    """Unlike `Known`, it keeps its object alive, since nothing else does."""

    operation = "constant"

    def __init__(self, function: types.FunctionType, result: Any) -> None:
        self.constant, self.label = result, identifier(f"result_of_{function.__name__}")

    def describe(self) -> str:
        return self.label
