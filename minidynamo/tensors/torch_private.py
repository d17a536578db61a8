"""Every private name of torch that tensors and lowering rely on, each behind a public one.

When a new release of torch moves something, this is the file to mend.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._library.fake_impl
import torch._library.simple_registry
import torch.fx._lazy_graph_module

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd

OpOverload = torch._ops.OpOverload
no_torch_function = _C._disabled_torch_function_impl
without_dispatch_to_python = _C._DisableTorchDispatch
without_torch_function = _C.DisableTorchFunction
without_autocast = _C._DisableAutocast
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_profiler_enabled = _C._autograd._profiler_enabled
set_grad_enabled = _C._set_grad_enabled
InferenceMode = _C._InferenceMode
is_functorch_wrapped = _C._functorch.is_functorch_wrapped_tensor
ignore_saved_tensors_hooks = _C._autograd._saved_tensors_hooks_set_tracing
LazyGraphModule = torch.fx._lazy_graph_module._LazyGraphModule


# A mode is any object with `__torch_dispatch__`. Subclassing `TorchDispatchMode` imports Dynamo.
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = functools.partial(_C._pop_torch_dispatch_stack, None)


@contextlib.contextmanager
def modes_restored() -> Iterator[None]:
    """A Ctrl-C at the start of a mode's `__exit__` would leave the user's tensors fake for good."""
    depth, were_ignored = _C._len_torch_dispatch_stack(), ignore_saved_tensors_hooks(False)
    try:
        ignore_saved_tensors_hooks(were_ignored)
        yield
    finally:
        ignore_saved_tensors_hooks(were_ignored)
        # The list keeps them alive: torch 2.10 crashes if it pops the last reference to a mode.
        for _ in [*map(_C._get_dispatch_stack_at, range(depth, _C._len_torch_dispatch_stack()))]:
            pop_dispatch_mode()


def dispatch_modes() -> list[Any]:
    """Those that are active, and the one that `make_fx(pre_dispatch=True)` keeps apart."""
    modes = [_C._get_dispatch_stack_at(at) for at in range(_C._len_torch_dispatch_stack())]
    early = torch._ops._get_dispatch_mode_pre_dispatch(_C._TorchDispatchModeKey.PROXY)
    return modes if early is None else [*modes, early]


def make_tensor_without_data(cls: type, metadata: Any, ask_python_for_sizes: bool) -> Any:
    tensor: torch.Tensor = torch.Tensor._make_wrapper_subclass(
        cls,
        metadata.size,
        metadata.stride,
        metadata.offset,
        dtype=metadata.dtype,
        device=metadata.device,
        dispatch_sizes_strides_policy="sizes" if ask_python_for_sizes else None,
        storage_size=2**62,  # Nothing is allocated, and any later change of layout is in bounds.
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def set_layout(tensor: torch.Tensor, metadata: Any) -> None:
    """Run the kernel of `as_strided_`, which touches no data, and nothing above it."""
    keys = _C.DispatchKeySet(_C.DispatchKey.CPU)
    layout = metadata.size, metadata.stride, metadata.offset
    torch.ops.aten.as_strided_.default.redispatch(keys, tensor, *layout)


def schema_of(op: Any) -> Any:
    return op._schema


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


is_view = torch.Tensor._is_view
is_zero_tensor = torch.Tensor._is_zerotensor
share_storage = _C._is_alias_of


def has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether it is defined in terms of other ops, which autograd would have run. The few that
    have a real kernel too, such as `silu_backward`, run that in eager, and so stay whole."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    return _C._dispatch_has_kernel(op.name()) and has(_COMPOSITE) and not has(_C.DispatchKey.CPU)


def run_composite(op: Any, args: Any, kwargs: Any) -> Any:
    tracking = _C.DispatchKey.ADInplaceOrView
    if not op.is_view or _C._dispatch_has_kernel_for_dispatch_key(op.name(), tracking):
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    with _C._SetExcludeDispatchKeyGuard(tracking, False):  # Its parts mark the result a view.
        return op._op_dk(_COMPOSITE, *args, **kwargs)


def fake_implementation(op: Any) -> Callable[..., Any] | None:
    """What `torch.library.register_fake` registered for a custom op."""
    return torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel


fake_implementation_context = torch._library.fake_impl.set_ctx_getter
"""Within it, `torch.library.get_ctx()` calls the given function."""


def python_kernel(op: Any) -> Any:
    """The function under `torch.library.custom_op`, if it is the op's only kernel. Or None."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    return definition._init_fn if definition and len(definition._backend_fns) == 1 else None


def is_aten_function(real: Any) -> bool:
    """As `torch.mm` is, and `torch.save` is not."""
    return real is getattr(_C._VariableFunctions, getattr(real, "__name__", ""), NotImplemented)
