"""What can happen to a tensor between the two passes: hooks repack it, or `.data` is assigned.

No guard covers that time, and kernels read raw memory. So the forward pass notes each tensor's
*footprint*, and a tensor that comes back with another is looked at closely.
"""

import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from minidynamo import events
from minidynamo.codegen.support.buffers import with_strides
from minidynamo.cpython.decode import decode
from minidynamo.cpython.instructions import JUMPS
from minidynamo.events.lowering import RanEagerly
from minidynamo.lowering.graphs import Function
from minidynamo.tensors import refusal, torch_private
from minidynamo.tensors.fake_tensor import Metadata

Footprint = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device, int]
"""Sizes, strides, dtype, device and address. A storage that is resized gets a new address."""


def footprints_of(tensors: Iterable[Any]) -> list[Any]:
    """ATen may leave out a result that only its own backward op would read, so None is allowed."""
    return [
        None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr())
        for x in tensors
    ]


def restored(tensors: Sequence[Any], footprints: list[Any]) -> Sequence[Any]:
    """The tensors, laid out as they were when their footprints were taken."""
    try:
        if footprints_of(tensors) == footprints:
            return tensors
    except RuntimeError:  # It has no strides or no address, and `restore` will say so.
        pass
    return [x if x is None else restore(x, old) for x, old in zip(tensors, footprints, strict=True)]


def restore(tensor: torch.Tensor, footprint: Footprint) -> torch.Tensor:
    reason = refusal(tensor)
    if not reason and tensor.shape != footprint[0]:
        reason = f"its shape was {list(footprint[0])}, and is {list(tensor.shape)}"
    if not reason and tensor.numel():
        layout = Metadata.of(tensor)
        if (layout.offset + layout.extent()) * tensor.itemsize > tensor.untyped_storage().nbytes():
            reason = "its storage has been freed or has shrunk"
    if reason:
        raise RuntimeError(f"a tensor has changed since a compiled graph kept it: {reason}")
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and (
        type(tensor) is torch.Tensor or issubclass(type(tensor), torch.nn.Parameter)
    )
    if is_plain and (tensor.dtype, tensor.device) == footprint[2:4]:
        return with_strides(tensor, footprint[1])
    return copy_into(footprint, tensor)


def copy_into(footprint: Footprint, tensor: torch.Tensor) -> torch.Tensor:
    size, stride, dtype, device, _ = footprint
    copy = torch.empty_strided(size, stride, dtype=dtype, device=device)
    distinct = tuple(slice(None if step else 1) for step in stride)
    copy[distinct] = tensor[distinct]
    return copy


def unless_hooks_change_values(compiled: Function, original: Function) -> Function:
    """A compiled graph saves other tensors than eager does. A hook that rounds them, say, would
    round other values, so under such a hook the graph runs as it is."""

    def run(*inputs: Any) -> Any:
        hooks = torch_private.saved_tensors_hooks()
        if hooks is None or all(map(_keeps_values, hooks)):
            return compiled(*inputs)
        events.emit(RanEagerly("hooks for saved tensors are active, and may change them"))
        return original(*inputs)

    return run


def _keeps_values(hook: Any) -> bool:
    """Checkpoints and `save_on_cpu` do, and so does a hook that only looks at its tensor."""
    is_method = isinstance(hook, types.MethodType)
    function = hook.__func__ if is_method else hook
    if not isinstance(function, types.FunctionType):
        return False
    name = f"{function.__module__}.{function.__qualname__}"
    if name.startswith(("torch.utils.checkpoint.", "torch.autograd.graph.save_on_cpu.")):
        return True
    return _returns_argument(function.__code__, place=int(is_method))


@functools.lru_cache(maxsize=32)
def _returns_argument(code: types.CodeType, place: int) -> bool:
    """Whether each way out of a function is `return tensor` or `return tensor.detach()`."""
    if place >= code.co_argcount:
        return False
    name, instructions = code.co_varnames[place], decode(code).instructions
    steps = [(each.name, each.argument) for each in instructions]
    jumped_to = {each.argument.target for each in instructions if each.name in JUMPS}
    endings = [decode(each.__code__).instructions for each in (lambda x: x, lambda x: x.detach())]
    returns = {at for at, each in enumerate(instructions) if each.name.startswith("RETURN")}
    for ending in endings:
        wanted = [("LOAD_FAST", name), *((each.name, each.argument) for each in ending[1:])]
        for start in range(len(steps)):
            rest = range(start + 1, start + len(wanted))
            if steps[start : rest.stop] == wanted and jumped_to.isdisjoint(rest):
                returns.remove(rest[-1])
    return not returns and ("STORE_FAST", name) not in steps
