"""Reading a tensor from outside: its fake, its symbolic sizes and its guards."""

import operator
from itertools import pairwise
from typing import Any

import torch

from minidynamo import markers, plugins
from minidynamo.guards.checks import Equal, TensorMatch, has_type, is_exactly
from minidynamo.guards.sources import Apply, Known, Source
from minidynamo.tensors import expression_of, refusal, torch_private
from minidynamo.tensors.fake_tensor import Metadata
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.numbers import new_symbol, source_of
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Object, Tensor

SIZE, STRIDE = torch_private.TensorBase.size, torch_private.TensorBase.stride


def why_untraceable(tensor: torch.Tensor) -> str | None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"it is a {type(tensor).__name__}, a subclass of Tensor"
    return refusal(tensor)


def untraceable(tensor: torch.Tensor) -> Unsupported:
    reason = f"a tensor is not traced, because {why_untraceable(tensor)}"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        reason += " with a __torch_dispatch__"
    return Unsupported(Break.TENSOR_KIND, reason)


def read_tensor(trace: Trace, real: torch.Tensor, source: Source) -> Object:
    """A `Tensor`, or for one that no fake can stand for, an object that every op breaks on."""
    trace.torch_state.guard_entry()
    if why_untraceable(real):
        return read_untraceable(trace, real, source)
    return read_metadata(trace, real, source)


def read_untraceable(trace: Trace, real: torch.Tensor, source: Source) -> Object:
    reason = Equal(Apply(why_untraceable, source), why_untraceable(real))
    trace.break_guards += trace.guard(has_type(source, type(real))), trace.guard(reason)
    return Object(type(real), source, real)


def read_metadata(trace: Trace, real: torch.Tensor, source: Source) -> Tensor:
    dims = dynamic_dimensions(trace, real, source)
    strides_vary = trace.options.observe(f"{source.name}.stride()", real.stride()) > 1
    if dims or (strides_vary and trace.options.dynamic is not False):
        tensor = with_symbols(trace, real, source, dims, strides_vary)
    else:
        tensor = Tensor(type(real), trace.fake_mode.from_real(real), source, real)
        trace.guard(TensorMatch(source, real, tuple(real.shape), real.stride()))
    if not torch.is_inference_mode_enabled():
        if real.is_inference():
            mark_as_inference(trace, tensor, source)
        else:
            trace.torch_state.unguarded_inputs.append(source)
    return tensor


def with_symbols(trace: Trace, real: Any, source: Source, dims: Any, strides_vary: bool) -> Tensor:
    """Dynamic sizes become symbols, and the strides that follow from them expressions. A stride
    that leaves a gap, as in `tokens[:, -length:]`, follows from nothing, and may be a symbol."""
    symbols = {dim: new_symbol(trace, real.size(dim), at(SIZE, source, dim), True) for dim in dims}
    sizes = [symbols[dim].symbolic if dim in dims else n for dim, n in enumerate(real.shape)]
    layout, strides, gaps = Metadata.of(real), {0: 0, 1: 1}, []
    for dim in layout.order():
        if (step := real.stride(dim)) not in strides and strides_vary:
            gaps.append(new_symbol(trace, step, at(STRIDE, source, dim), is_size=True))
            strides[step] = gaps[-1].symbolic
        strides.setdefault(step * real.size(dim), strides.setdefault(step, step) * sizes[dim])
    for inner, outer in pairwise(sorted({*real.stride()})) if gaps else ():
        bool(strides[inner] < strides[outer])  # Asking guards the order of dimensions in memory.
    layout = layout.viewed(sizes, [strides[step] for step in real.stride()])
    guard_layout(trace, real, source, layout, [*symbols.values(), *gaps])
    tensor = Tensor(type(real), trace.fake_mode.from_real(real, layout=layout), source, real)
    tensor.symbolic_layout, tensor.stride_symbols = layout, [each.symbolic for each in gaps]
    for dim, symbol in symbols.items():
        symbol.size_of = tensor, dim
    return tensor


def guard_layout(trace: Trace, real: Any, source: Source, layout: Metadata, symbols: Any) -> None:
    constants = layout.map(lambda number: number if type(number) is int else None)
    trace.guard(TensorMatch(source, real, constants.size, constants.stride))
    for symbol in symbols:
        trace.guard(is_exactly(Apply(operator.ge, symbol.source, Known(2)), True))
    for dim, stride in enumerate(layout.stride):
        actual, expected = at(STRIDE, source, dim), source_of(trace, expression_of(stride))
        if type(stride) is not int and expected.name != actual.name:
            trace.guard(is_exactly(Apply(operator.eq, actual, expected), True))


def mark_as_inference(trace: Trace, tensor: Tensor, source: Source) -> None:
    """An inference tensor gets a fake that is one, so that torch refuses to save or write it."""
    is_inference = Apply(torch_private.TensorBase.is_inference, source)
    trace.break_guards.append(trace.guard(is_exactly(is_inference, True)))
    tensor.fake = trace.fake_mode.inference_twin(tensor.fake)


def at(method: Any, tensor: Source, dim: int) -> Source:
    return Apply(method, tensor, Known(dim))


def dynamic_dimensions(trace: Trace, real: torch.Tensor, source: Source) -> list[int]:
    """Sizes 0 and 1 stay constants, because they broadcast and stride unlike all others."""
    dynamic = trace.options.dynamic
    marked = getattr(real, markers.DYNAMIC_DIMENSIONS, ())
    marks = plugins.ask_torch("dimensions", real) or {}
    is_weight = issubclass(type(real), torch.nn.Parameter)
    chosen = []
    for dim, size in enumerate(real.shape):
        has_changed = trace.options.observe(f"{source.name} {dim} of {real.dim()}", size) > 1
        wanted = dim in marked or has_changed or (dynamic and not is_weight)
        if marks.get(dim, wanted and dynamic is not False) and size >= 2:
            chosen.append(dim)
    return chosen
