"""Reading a tensor from outside: its fake, its symbolic sizes and its guards."""

import operator

import torch

from minidynamo import markers
from minidynamo.guards.checks import Equal, TensorMatch, has_type, is_exactly
from minidynamo.guards.sources import Apply, Known, Source
from minidynamo.tensors import expression_of, refusal
from minidynamo.tracer import numbers
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Object, Tensor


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
    """Dynamic sizes become symbols, and the strides that follow from them expressions."""
    symbols = {
        dim: numbers.new_symbol(trace, real.size(dim), size_of(source, dim), is_size=True)
        for dim in dynamic_dimensions(trace, real, source)
    }
    sizes = {dim: symbol.symbolic for dim, symbol in symbols.items()}
    tensor = Tensor(type(real), trace.fake_mode.from_real(real, sizes), source, real)
    tensor.symbolic_sizes = sizes
    strides = tensor.fake.stride()
    static_sizes = tuple(None if dim in sizes else size for dim, size in enumerate(real.shape))
    static_strides = tuple(stride if type(stride) is int else None for stride in strides)
    trace.guard(TensorMatch(source, real, static_sizes, static_strides))

    for dim, symbol in symbols.items():
        symbol.size_of = tensor, dim
        trace.guard(is_exactly(Apply(operator.ge, symbol.source, Known(2)), True))
    for dim, stride in enumerate(strides):
        if type(stride) is not int:
            actual = Apply(torch._C.TensorBase.stride, source, Known(dim))
            expected = numbers.source_of(trace, expression_of(stride))
            trace.guard(is_exactly(Apply(operator.eq, actual, expected), True))
    if not torch.is_inference_mode_enabled():
        if real.is_inference():
            mark_as_inference(trace, tensor, source)
        else:
            trace.torch_state.unguarded_inputs.append(source)
    return tensor


def mark_as_inference(trace: Trace, tensor: Tensor, source: Source) -> None:
    """An inference tensor gets a fake that is one, so that torch refuses to save or write it."""
    is_inference = Apply(torch._C.TensorBase.is_inference, source)
    trace.break_guards.append(trace.guard(is_exactly(is_inference, True)))
    tensor.fake = trace.fake_mode.inference_twin(tensor.fake)


def size_of(source: Source, dim: int) -> Source:
    return Apply(torch._C.TensorBase.size, source, Known(dim))


def dynamic_dimensions(trace: Trace, real: torch.Tensor, source: Source) -> list[int]:
    """Sizes 0 and 1 stay constants, because they broadcast and stride unlike all others."""
    dynamic = trace.options.dynamic
    marked = getattr(real, markers.DYNAMIC_DIMENSIONS, ())
    is_weight = issubclass(type(real), torch.nn.Parameter)
    chosen = []
    for dim, size in enumerate(real.shape):
        has_changed = trace.options.observe(f"{source.name} {dim} of {real.dim()}", size) > 1
        wanted = dim in marked or has_changed or (dynamic and not is_weight)
        if wanted and dynamic is not False and size >= 2:
            chosen.append(dim)
    return chosen
