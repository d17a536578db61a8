"""Start a Triton kernel: on its tensors' GPU, or in Triton's interpreter if they are on the CPU.

Triton offers its interpreter to a whole process, through a variable that must be set before it
is imported. We want it for one launch, so we use the interpreter's classes directly.
"""

import functools
import os
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

# Eager neither fuses a multiplication into an addition nor flushes tiny numbers to zero.
GPU_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def index_type(elements: int, *tensors: torch.Tensor) -> Any:
    """Division is several times as fast in 32 bits. The margin is for the lanes that are masked."""
    extents = [tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in tensors]
    return tl.int32 if max(elements, *extents) < 2**30 else tl.int64


def launch(kernel: Any, grid: tuple[int, int], *arguments: Any, **constants: Any) -> None:
    device = arguments[0].device
    if grid[0] == 0:
        return
    if device.type == "cpu":
        _interpret(kernel, grid, arguments, constants)
    else:
        with torch.cuda.device(device):  # Triton takes the current stream of the current device.
            kernel[grid](*arguments, **constants, **GPU_OPTIONS)


_lock = threading.RLock()
"""The interpreter works by patching `triton.language` for the length of a launch."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


def _interpret(kernel: Any, grid: tuple[int, int], arguments: Any, constants: Any) -> None:
    with _lock, np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # `tl.sum` and our helpers were made for the compiler, and refuse to be called.
        refuse = triton.JITFunction.__call__
        triton.JITFunction.__call__ = lambda self, *args, **kwargs: self.fn(*args, **kwargs)
        try:
            _interpreted(kernel.fn)[grid](*arguments, **constants)
        finally:
            triton.JITFunction.__call__ = refuse


@functools.lru_cache(maxsize=256)
def _interpreted(function: Any) -> Any:
    """The interpreter patches the modules that it finds among the function's globals."""
    names = {**function.__globals__, "libdevice": _Libdevice(), "__core": tl.core}
    copy = types.FunctionType(function.__code__, names)
    copy.__annotations__ = function.__annotations__
    return interpreter.InterpretedFunction(copy)


class _Libdevice:
    """CUDA's math library, which the interpreter lacks, as the same functions of torch."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(
            torch, {"div_rn": "div", "sqrt_rn": "sqrt", "rint": "round"}.get(name, name)
        )

        def call(*blocks: Any) -> Any:
            result = function(*(torch.from_numpy(np.array(each.handle.data)) for each in blocks))
            dtype = tl.int1 if result.dtype == torch.bool else blocks[0].dtype
            is_block = any(len(each.shape) for each in blocks)
            kind = tl.block_type(dtype, list(result.shape)) if is_block else dtype
            return tl.tensor(interpreter.TensorHandle(result.numpy(), dtype), kind)

        return call
