"""Every private name of torch that our Python relies on, each behind a public one.

When a new release of torch moves something, this is the file to mend. The C runtime looks up two
more: Dynamo's stance in `runtime/hook.c`, and the methods of a tensor in `runtime/tensor.c`.
"""

import contextlib
import functools
import linecache
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch._library.fake_impl
import torch._library.simple_registry
import torch.fx._lazy_graph_module
import torch.utils._device
from torch.autograd import forward_ad
from torch.distributions import distribution

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd

# Tensors, ops and the dispatcher

TensorBase = _C.TensorBase
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
no_torch_function = _C._disabled_torch_function_impl
without_dispatch_to_python = _C._DisableTorchDispatch
without_torch_function = _C.DisableTorchFunction
without_autocast = _C._DisableAutocast
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_profiler_enabled = _C._autograd._profiler_enabled
PROFILER_IS_ON = "profiler._is_profiler_enabled"  # For all threads, and read without a call.
QuickLabel = _C._profiler._RecordFunctionFast  # A tenth of the cost of `record_function`.
set_grad_enabled = _C._set_grad_enabled
InferenceMode = _C._InferenceMode
is_functorch_wrapped = _C._functorch.is_functorch_wrapped_tensor
ignore_saved_tensors_hooks = _C._autograd._saved_tensors_hooks_set_tracing
LazyGraphModule = torch.fx._lazy_graph_module._LazyGraphModule


# A mode is any object with `__torch_dispatch__`. Subclassing `TorchDispatchMode` imports Dynamo.
dispatch_mode_count = _C._len_torch_dispatch_stack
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


schema_of = operator.attrgetter("_schema")
op_of_custom = operator.attrgetter("_opoverload")
version_of = operator.attrgetter("_version")
is_view = torch.Tensor._is_view
is_zero_tensor = torch.Tensor._is_zerotensor
share_storage = _C._is_alias_of
FORWARD_AD_LEVEL = "_current_level"


def has_tangent(tensor: torch.Tensor) -> bool:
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
    return real is getattr(aten_functions, getattr(real, "__name__", ""), NotImplemented)


def qualified_op_name(real: Any) -> str | None:
    return getattr(getattr(real, "overloadpacket", real), "_qualified_op_name", None)


def forgetful(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """FX keeps the source of every graph for ever. Have it forget this one when it dies."""

    def forget(own_class: Any) -> None:  # A lazy module only makes its code on first use.
        filename = own_class.forward.__code__.co_filename
        if torch.fx.graph_module._loader.eval_cache.pop(filename, None):
            linecache.cache.pop(filename, None)

    weakref.finalize(module, forget, type(module)).atexit = False
    return module


def let_fx_print(cls: type, module: str) -> None:
    """FX raises on a callable without a `__module__`. Tell it where those of one class live."""
    name_of = torch.fx.graph._get_qualified_name
    torch.fx.graph._get_qualified_name = lambda func: (
        f"{module}.{func.__name__}" if isinstance(func, cls) else name_of(func)
    )


# Where torch keeps its functions, and those that the tracer has a model of

EXTENSION_FILE = _C.__file__
NN_FUNCTIONS = "torch._C._nn"
"""How generated code spells `nn_functions`."""
aten_functions, nn_functions = _C._VariableFunctions, _C._nn
C_NAMESPACES = aten_functions, nn_functions, _C._linalg, _C._fft, _C._special
masked_functions, VF, tensor_module = torch.masked._ops, torch._VF, torch._tensor
OP_FINDERS = torch._ops._Ops, torch._ops._OpNamespace, OpOverloadPacket
pytree, associative_scan = torch.utils._pytree, torch._higher_order_ops.associative_scan
infer_size, group_tensors = _C._infer_size, _C._group_tensors_by_device_and_dtype
log_api_usage = _C._log_api_usage_once
PURE_FUNCTIONS = _C._is_autocast_available, _C._nn._parse_to, _C._get_privateuse1_backend_name
is_jit_tracing, is_transform_active = _C._is_tracing, _C._are_functorch_transforms_active
VALIDATORS = [*filter(None, [vars(distribution).get("_all_true_or_runtime_assert")])]  # In 2.16.
ATTENTION_NOTE = "sdpa_kernel_uses_priority"

# Switches, and the stack of function modes

DeviceContext = torch.utils._device.DeviceContext
function_modes = torch.overrides._get_current_function_mode_stack
function_mode_count, function_mode_at = _C._len_torch_function_stack, _C._get_function_stack_at
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
has_function_mode = _C._is_torch_function_mode_enabled
AUTOCAST_DEVICES = tuple(_C._autocast_supported_devices())
fp32_precision_accessors = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
_GETTERS = """is_grad_enabled is_autocast_enabled get_autocast_dtype is_autocast_cache_enabled
    get_default_dtype _get_tracing_state _is_tracing
    _len_torch_function_stack _len_torch_dispatch_stack _are_functorch_transforms_active
    _get_deterministic_algorithms _get_float32_matmul_precision _get_cudnn_enabled
    _get_mkldnn_enabled get_num_threads is_anomaly_enabled _get_default_device"""
GETTERS = [getattr(_C, name) for name in _GETTERS.split()]


def getter(switch: str) -> Any:
    """The function in C that reads a switch, or None if this release has no such switch."""
    return getattr(_C, f"_get_{switch}", None)


def setter(switch: str) -> Any:
    return getattr(_C, f"_set_{switch}")


# Autograd's engine

next_autograd_sequence_number = _C._autograd._get_sequence_nr
preserving_version = torch.autograd._unsafe_preserve_version_counter
saved_tensors_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, False)
backward_keeps_graph = _C._autograd._get_current_graph_task_keep_graph
backward_fills_every_grad = torch.autograd._is_checkpoint_valid
is_batched = _C._functorch.is_legacy_batchedtensor
replaying_views = torch.autograd._force_original_view_tracking
sequence_number_of = operator.methodcaller("_sequence_nr")
results_of = operator.attrgetter("_input_metadata")
"""The `shape` and `dtype` of each tensor whose gradient an autograd node receives."""


def runs_only_once(grad_fn: Any) -> bool:
    """Whether a backward pass frees something of the node's, so that a second one raises."""
    for name in fields_for_saving(grad_fn):
        saved = getattr(grad_fn, name)
        if any(x.data is not None for x in (saved if type(saved) is tuple else [saved]) if x):
            return True
    return type(grad_fn).__name__ == "CopySlices"  # It frees the node that it wraps.


def fields_for_saving(grad_fn: Any) -> list[str]:
    return [name for name in dir(grad_fn) if name.startswith("_raw_saved_")]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes this one to be a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


@contextlib.contextmanager
def outside_batched_gradients() -> Iterator[None]:
    """`is_grads_batched=True` forbids `backward()`. Batched tensors work outside it as well."""
    depth = _C._vmapmode_increment_nesting()
    for _ in range(depth):
        _C._vmapmode_decrement_nesting()
    try:
        yield
    finally:
        for _ in range(depth - 1):
            _C._vmapmode_increment_nesting()


def _batch_level() -> int:
    _C._vmapmode_increment_nesting()
    return _C._vmapmode_decrement_nesting()


def unbatched(tensor: Any) -> Any:
    """The tensor behind a gradient of `is_grads_batched=True`. Any other value passes through."""
    if tensor is None or not is_batched(tensor):
        return tensor
    return torch._remove_batch_dim(tensor, _batch_level(), 1, 0)


def batched_like(tensor: Any, original: Any) -> Any:
    """Undo `unbatched(original)`."""
    if original is None or not is_batched(original):
        return tensor
    return torch._add_batch_dim(tensor, 0, _batch_level())


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """If torch.compile has made the graph, its frame hook is still on when autograd calls us."""
    skip = _C._dynamo.eval_frame._FrameAction.SKIP
    with_callees = _C._dynamo.eval_frame._FrameExecStrategy(skip, skip)
    _C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, with_callees)
    return function


def is_of_custom_op(grad_fn: Any) -> bool:
    return type(grad_fn).__name__.startswith("GeneratedBackwardFor")


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


# What the user has told Dynamo. Nothing here imports it, or changes it.

DYNAMIC_MARKS = [f"_dynamo_{kind}_indices" for kind in ("dynamic", "weak_dynamic", "unbacked")]
STATIC_MARK = "_dynamo_static_indices"
CONSTANT_MARK = "_dynamo_marked_constant"


def dynamo_global(module: str, name: str) -> Any:
    """None if that module of Dynamo's has not been imported."""
    return getattr(sys.modules.get(f"torch._dynamo.{module}"), name, None)


def dynamo_stance() -> Any:
    """It has the name in `stance`, and what `force_backend` gave in `backend`."""
    return dynamo_global("eval_frame", "_stance")


def ids_allowed_in_graph() -> Collection[int]:
    allowed = dynamo_global("trace_rules", "_allowed_callable_ids")
    return getattr(allowed, "function_ids", None) or ()


def dynamo_backends() -> Mapping[Any, Any]:
    return dynamo_global("backends.registry", "_COMPILER_FNS") or {}
