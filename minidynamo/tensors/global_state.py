"""The switches of torch that change what an op does, listed once (Dynamo: `GlobalStateGuard`).

Guards, the caches of probes and of lowered graphs, and any replay of a forward pass read this
table. Most of its getters and setters are private: the public ones wrap them in Python, which a
guard cannot afford.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from minidynamo.tensors import torch_private
from minidynamo.tensors.torch_private import AUTOCAST_DEVICES, DeviceContext

# Patterns for the names of the ops that a switch can affect.
EVERY_OP = ""
ATTENTION = "attention|transformer"
RECURRENT = "rnn|lstm|gru"
CONVOLUTIONS = "conv"
PRODUCTS = f"mm|mv|dot|linear|linalg|{ATTENTION}|{RECURRENT}|{CONVOLUTIONS}"
LIBRARY_OPS = f"{PRODUCTS}|batch_norm|instance_norm|ctc_loss|grid"
NO_OP = "^$"


@dataclass(frozen=True)
class Switch:
    getter: Callable[..., Any]
    setter: Callable[..., Any] = field(compare=False)
    args: tuple[Any, ...] = ()
    affects: str = field(default=EVERY_OP, compare=False)
    device: str | None = field(default=None, compare=False)
    """The one type of device on which it matters."""

    def get(self) -> Any:
        return self.getter(*self.args)

    def set(self, value: Any) -> None:
        self.setter(*self.args, value)


def default_devices() -> tuple[torch.device, ...] | None:
    """Those of the modes that `torch.device` and `set_default_device` push. The last one counts.
    None if another function mode is active, or if tensors are made without data."""
    modes = torch_private.function_modes()
    devices = tuple([each.device for each in modes if type(each) is DeviceContext])
    is_plain = len(devices) == len(modes) and all(each.type != "meta" for each in devices)
    return devices if is_plain else None


@torch.fx.node.has_side_effect
def set_default_devices(devices: tuple[torch.device, ...] | None) -> None:
    modes = [torch_private.pop_function_mode() for _ in range(torch_private.function_mode_count())]
    others = [each for each in modes if type(each) is not DeviceContext]
    for mode in (*map(DeviceContext, devices or ()), *reversed(others)):
        torch_private.push_function_mode(mode)


def attention_priority() -> tuple[int, ...]:
    return tuple(get_attention_order())


def _flags(names: str, affects: str, device: str | None = None) -> Iterator[Switch]:
    """Those that this release of torch has. The setter's name follows a colon if it differs."""
    for name in names.split():
        getter, _, setter = name.partition(":")
        if get := torch_private.getter(getter):
            yield Switch(get, torch_private.setter(setter or getter), (), affects, device)


def _precision(library: str, ops: str, affects: str, device: str | None = None) -> Switch:
    return Switch(*torch_private.fp32_precision_accessors, (library, ops), affects, device)


def _paired(get: Any, get_other: Any, set_both: Any) -> tuple[Switch, Switch]:
    """A mode and an option of it, which share a setter."""
    return (
        Switch(get, lambda value: set_both(value, get_other())),
        Switch(get_other, lambda value: set_both(get(), value), affects=NO_OP),
    )


def autocast_enabled(device: str) -> Switch:
    return Switch(torch.is_autocast_enabled, torch.set_autocast_enabled, (device,))


def autocast_dtype(device: str) -> Switch:
    return Switch(torch.get_autocast_dtype, torch.set_autocast_dtype, (device,))


GRAD_MODE = Switch(torch.is_grad_enabled, torch_private.set_grad_enabled)
DEFAULT_DTYPE = Switch(torch.get_default_dtype, torch.set_default_dtype)
DEFAULT_DEVICES = Switch(default_devices, set_default_devices)
AUTOCAST_CACHE = Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)
get_attention_order = torch_private.getter("sdp_priority_order")
_set_deterministic = torch_private.setter("deterministic_algorithms")
ANOMALY_MODE, _ANOMALY_CHECKS_NAN = _paired(
    torch.is_anomaly_enabled, torch.is_anomaly_check_nan_enabled, torch.set_anomaly_enabled
)
ATTENTION_BACKENDS = (
    *_flags("flash_sdp_enabled:sdp_use_flash math_sdp_enabled:sdp_use_math", ATTENTION),
    *_flags("mem_efficient_sdp_enabled:sdp_use_mem_efficient", ATTENTION),
    *_flags("overrideable_sdp_enabled:sdp_use_overrideable", ATTENTION),
    *_flags("cudnn_sdp_enabled:sdp_use_cudnn fa3_sdp_enabled:sdp_use_fa3", ATTENTION, "cuda"),
    Switch(attention_priority, torch_private.setter("sdp_priority_order"), affects=ATTENTION),
)

# These act on a call before it reaches a kernel.
ABOVE_KERNELS = (
    DEFAULT_DEVICES,
    ANOMALY_MODE,
    _ANOMALY_CHECKS_NAN,
    AUTOCAST_CACHE,
    *map(autocast_enabled, AUTOCAST_DEVICES),
    *map(autocast_dtype, AUTOCAST_DEVICES),
)
# These choose a kernel, or change what it gives. One that others inherit from comes before them.
IN_KERNELS = (
    GRAD_MODE,
    DEFAULT_DTYPE,
    *_paired(
        torch_private.getter("deterministic_algorithms"),
        torch_private.getter("deterministic_algorithms_warn_only"),
        lambda mode, warn_only: _set_deterministic(mode, warn_only=warn_only),
    ),
    *_flags("deterministic_fill_uninitialized_memory", "empty"),
    *ATTENTION_BACKENDS,
    *_flags("math_sdp_allow_fp16_bf16_reduction", ATTENTION),
    *_flags("mkldnn_enabled mkldnn_deterministic", LIBRARY_OPS),
    *_flags("nnpack_enabled", CONVOLUTIONS, "cpu"),
    *_flags("cudnn_enabled cudnn_deterministic cudnn_benchmark", LIBRARY_OPS, "cuda"),
    *_flags("cublas_allow_fp16_accumulation", PRODUCTS, "cuda"),
    _precision("generic", "all", NO_OP),
    _precision("mkldnn", "all", NO_OP),
    _precision("mkldnn", "matmul", PRODUCTS, "cpu"),
    _precision("mkldnn", "conv", CONVOLUTIONS, "cpu"),
    _precision("mkldnn", "rnn", RECURRENT, "cpu"),
    _precision("cuda", "all", NO_OP),
    _precision("cuda", "matmul", PRODUCTS, "cuda"),
    _precision("cuda", "conv", CONVOLUTIONS, "cuda"),
    _precision("cuda", "rnn", RECURRENT, "cuda"),
)
SWITCHES = ABOVE_KERNELS + IN_KERNELS

Snapshot = tuple[Any, ...]


@functools.cache
def affecting(op_name: str) -> tuple[Switch, ...]:
    """The switches in kernels that an op of this name may read. A custom op may read any."""
    if "::" in op_name:
        return IN_KERNELS
    return tuple(each for each in IN_KERNELS if re.search(each.affects, op_name))


def snapshot(switches: Iterable[Switch] = SWITCHES) -> Snapshot:
    """The present values, which can be a key in a dict."""
    return tuple([each.getter(*each.args) for each in switches])


def is_any_autocast_enabled() -> bool:
    """Torch's own answer overlooks MPS."""
    return torch_private.is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


@torch.fx.node.has_side_effect
def enter_inference_mode(mode: bool = True) -> Any:
    """Enter `torch.inference_mode(mode)`. Returns the token with which to leave it."""
    token = torch_private.InferenceMode(mode)
    token.__enter__()
    return token


@torch.fx.node.has_side_effect
def exit_inference_mode(token: Any) -> None:
    token.__exit__(None, None, None)
