"""Start a Triton kernel: on its tensors' GPU, or in Triton's interpreter if they are on the CPU.

Triton offers its interpreter to a whole process, through a variable that must be set before it
is imported. We want it for one launch, so we use the interpreter's classes directly.
"""

import contextvars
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
from torch.torch_version import TorchVersion
from triton.runtime import driver, interpreter, jit

from minidynamo.codegen.support.unpatched import Tensor

# Eager neither fuses a multiplication into an addition nor flushes tiny numbers to zero.
GPU_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

_KNOWS_LAUNCHER = TorchVersion(triton.__version__) < "3.10"
"""`_launch_on_gpu` relies on what Triton specializes on, and on how it calls what it compiled."""

_NO_HOOKS = None, None, None

_is_rehearsal = contextvars.ContextVar("minidynamo rehearsal", default=False)
_MOST_REHEARSALS = 256


def adopt(kernel: Any) -> Any:
    """Ready a generated kernel for `launch`: mortal, and with a file name that `ptxas` accepts."""
    _unregister(kernel.fn)
    kernel.versions, kernel.original = {}, _first_alike(kernel)
    kernel.pointers = sum(name.endswith("_ptr") for name in kernel.arg_names)
    kernel.readable_code = code = kernel.fn.__code__
    kernel.file_name = code.co_filename.encode("ascii", "replace").decode()
    kernel.fn.__code__ = code.replace(co_filename=kernel.file_name)  # Older versions look here.
    return kernel


def _first_alike(kernel: Any) -> Any:
    """The layers of a model have kernels that differ only in their names. One is compiled."""
    function, code = kernel.fn, kernel.fn.__code__
    annotations = [function.__annotations__.get(name) for name in kernel.arg_names]
    key = code.co_code, code.co_names, repr(code.co_consts), repr(annotations)
    return function.__globals__.setdefault("__kernels__", {}).setdefault(key, kernel)


def _unregister(function: Any) -> None:
    """Triton 3.9 keeps every kernel in a registry, for ever."""
    registry = getattr(jit, "_triton_jit_function_registry", {})
    registry.pop(f"{function.__module__}:{function.__qualname__}", None)


def index_type(elements: int, *tensors: torch.Tensor) -> Any:
    """Division is several times as fast in 32 bits. The margin is for the lanes that are masked."""
    extents = [tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in tensors]
    return tl.int32 if max(elements, *extents) < 2**30 else tl.int64


def launch(kernel: Any, grid: tuple[int, int], *arguments: Any, **constants: Any) -> None:
    """The arguments are the tensors, and then the numbers."""
    if grid[0] == 0:
        return
    if _is_rehearsal.get():
        grid = 0, 1
    start = _interpret if arguments[0].is_cpu else _launch_on_gpu
    start(kernel, grid, arguments, constants)


def _launch_on_gpu(kernel: Any, grid: tuple[int, int], arguments: Any, constants: Any) -> None:
    """`kernel[grid](...)` takes longer to find the compiled version than a small kernel runs.

    So it is asked once for each version, which is then called directly, as Inductor does too.
    That skips Triton's launch hooks. The dtypes need no look, since they never change.
    """
    gpu, device = driver.active, arguments[0].get_device()
    if device != gpu.get_current_device():
        with torch.cuda.device(device):
            _launch_on_gpu(kernel, grid, arguments, constants)
        return
    addresses = [*map(Tensor.data_ptr, arguments[: kernel.pointers])]
    numbers = arguments[kernel.pointers :]
    aligned = [address % 16 == 0 for address in addresses]
    key = (device, *aligned, *map(_kind_of_number, numbers), *constants.values())
    if version := kernel.versions.get(key):
        run, handles, built_in = version
        run(*grid, 1, gpu.get_current_stream(device), *handles, *addresses, *numbers, *built_in)
        return
    built = kernel.original[grid](*arguments, **constants, **GPU_OPTIONS)
    if _KNOWS_LAUNCHER:
        handles = built.function, built.packed_metadata, *_NO_HOOKS
        built_in = [constants[name] for name in kernel.arg_names[len(arguments) :]]
        kernel.versions[key] = built.run, handles, built_in


def _kind_of_number(number: float) -> object:
    """Triton compiles anew for a 1, for a multiple of 16, and for each width of integer."""
    if type(number) is not int:
        return type(number)
    return number == 1, number % 16 == 0, -(2**31) <= number < 2**31, -(2**63) <= number < 2**63


def rehearse(launcher: Callable[..., None], device: str, *arguments: Any) -> None:
    """Launch with an empty grid, which compiles and loads the kernels and runs nothing.

    Triton compiles at a launch, again for other sizes and alignments, and that can fail. So a
    graph rehearses before it writes to an input. A dtype stands for a buffer that is still to come.
    """
    rehearsed = vars(launcher).setdefault("rehearsed", set())
    key = tuple(map(_what_triton_sees, arguments))
    if key in rehearsed:
        return
    stand_ins = [
        torch.empty(1, dtype=each, device=device) if isinstance(each, torch.dtype) else each
        for each in arguments
    ]
    context = contextvars.copy_context()
    context.run(_is_rehearsal.set, True)
    context.run(launcher, *stand_ins)
    if len(rehearsed) >= _MOST_REHEARSALS:
        rehearsed.clear()
    rehearsed.add(key)


def _what_triton_sees(argument: Any) -> int | None:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr() % 16 == 0
    return argument if isinstance(argument, int) else None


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
            _interpreted(kernel)[grid](*arguments, **constants)
        finally:
            triton.JITFunction.__call__ = refuse
            _unregister(kernel.fn)  # The interpreter registers its copy under the same name.


def _interpreted(kernel: Any) -> Any:
    """The interpreter patches the modules that it finds among the function's globals."""
    if not hasattr(kernel, "interpreted"):
        names = {**kernel.fn.__globals__, "libdevice": _Libdevice(), "__core": tl.core}
        copy = types.FunctionType(kernel.readable_code, names)
        copy.__annotations__ = kernel.fn.__annotations__
        kernel.interpreted = interpreter.InterpretedFunction(copy)
        kernel.interpreted.rewritten_fn = {}  # The one of its class would keep the copy for ever.
    return kernel.interpreted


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
