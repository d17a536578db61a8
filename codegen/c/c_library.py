"""Build generated C with the system's compiler, and call it (Inductor: `codecache.py`)."""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from minidynamo.codegen.c import c_cache
from minidynamo.codegen.c.c_prelude import FLOAT_ERRORS, PRELUDE
from minidynamo.codegen.support import threads as openmp
from minidynamo.codegen.support.unpatched import Tensor
from minidynamo.cpython import generated
from minidynamo.errors import BackendUnavailableError
from minidynamo.settings import variable
from minidynamo.tensors import torch_private

FLAGS = (
    *("-std=gnu11", "-O3", "-shared", "-fPIC"),
    "-fwrapv",  # Integers wrap around, as tensors do.
    "-ffp-contract=off",  # A fused multiply-add would make `a * b - a * b` differ from 0.
    # Nobody reads errno, and an op may be moved or skipped whatever exception it would note, which
    # `arrays/kernels/` allows for. Neither flag changes a value.
    *("-fno-math-errno", "-fno-trapping-math"),
    # Or the compiler pairs them into a `sincos`, which it cannot vectorize.
    *("-fno-builtin-sin", "-fno-builtin-sinf"),
)

TUNINGS = (("-march=native", "-mprefer-vector-width=512"), ("-march=native",), ())

_NUMBERS: dict[str, Any] = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}


def find_compiler() -> tuple[str, ...]:
    """The command named by `CC`, or else the first of the usual ones."""
    command = os.path.expanduser(variable("CC"))
    try:  # A path needs no quotes for its spaces, and on Windows a backslash escapes nothing.
        chosen = [command] if shutil.which(command) else shlex.split(command, posix=os.sep == "/")
    except ValueError as error:
        raise BackendUnavailableError(f"CC is {command!r}, which is no command: {error}") from None
    for name in chosen[:1] or ["cc", "gcc", "clang"]:
        if path := shutil.which(name.strip('"')):
            return (path, *chosen[1:])
    missing = (
        f"CC names {chosen[0]!r}, which was not found" if chosen else "there is none on the PATH"
    )
    raise BackendUnavailableError(
        f'backend="c" needs a C compiler, and {missing}. Install gcc or clang, or point CC at one. '
        'The default backend, "auto", needs no compiler.'
    )


class Library:
    def __init__(self, source: str) -> None:
        generated.write("kernels.c", source)
        self._library = _load(source)

    def kernel(self, name: str, tensors: int, numbers: Sequence[str] = ()) -> Callable[..., None]:
        """A function of some tensors, then some numbers. It releases the GIL while it runs."""
        function = self._library[name]
        types = [_NUMBERS[each] for each in numbers]
        function.argtypes = [*[ctypes.c_void_p] * tensors, *types, ctypes.c_int]

        def call(*arguments: Any, threads: int = 0) -> None:
            try:
                addresses = [*map(Tensor.data_ptr, arguments[:tensors])]
            except TypeError:  # The kernel is one of a NumPy program.
                addresses = [each.ctypes.data for each in arguments[:tensors]]
            if function(*addresses, *arguments[tensors:], threads or _openmp_threads()):
                raise MemoryError(f"{name} could not allocate its partial results")

        def float_errors(*arguments: Any, threads: int = 0) -> int:
            """Call it, and return the errors as a NumPy kernel does. Some may be spurious."""
            threads, take_errors = threads or _openmp_threads(), _error_taker()
            take_errors(threads)
            call(*arguments, threads=threads)
            return take_errors(threads)

        vars(call)["float_errors"] = float_errors
        return call


def _load(source: str) -> ctypes.CDLL:
    compiler = find_compiler()
    flags = FLAGS, _speed_flags(compiler)
    entry = c_cache.entry_for((source, PRELUDE, compiler, _version(compiler), flags, _processor()))
    return c_cache.load(entry) or _build(source, compiler, entry)


@functools.cache
def _error_taker() -> Callable[[int], int]:
    return _load(FLOAT_ERRORS).take_float_errors


@functools.cache
def _speed_flags(compiler: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The first of these that gives a library which loads is used."""
    threading: list[tuple[str, ...]] = [("-fopenmp",), ("-fopenmp-simd",)]
    # Apple's clang has no OpenMP runtime, and a second copy of LLVM's ends the process. So where
    # torch has loaded LLVM's, clang only writes the calls, and the loader finds them there.
    if b"clang" in _version(compiler) and _torch_has_llvms_openmp():
        unresolved = ["-Wl,-undefined,dynamic_lookup"] if sys.platform == "darwin" else []
        threading[0] = ("-Xclang", "-fopenmp", *unresolved)
    return [*(each + tuning for each in threading for tuning in TUNINGS), ()]


def _torch_has_llvms_openmp() -> bool:
    return hasattr(ctypes.CDLL(torch_private.EXTENSION_FILE), "__kmpc_fork_call")


def _openmp_threads() -> int:
    return 1 if openmp.is_forked else torch.get_num_threads()


@functools.cache
def _version(compiler: tuple[str, ...]) -> bytes:
    return subprocess.run([*compiler, "--version"], capture_output=True, check=False).stdout


@functools.cache
def _processor() -> list[str]:
    """A home folder may be shared by machines with different instructions."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return [platform.machine(), platform.processor(), platform.node()]
    return [line for line in first if line.startswith(("model", "flags", "Features", "CPU part"))]


def _build(source: str, compiler: tuple[str, ...], entry: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="minidynamo-", ignore_cleanup_errors=True) as folder:
        Path(folder, "prelude.h").write_text(PRELUDE, encoding="utf-8")
        Path(folder, "kernels.c").write_text(source, encoding="utf-8")
        built = Path(folder, "kernels.so")
        for speed in _speed_flags(compiler):
            command = [*compiler, *FLAGS, *speed, f"{folder}/kernels.c", "-o", str(built), "-lm"]
            result = subprocess.run(command, capture_output=True, check=False)
            if result.returncode == 0 and built.exists():
                c_cache.store(built.read_bytes(), entry)
                with contextlib.suppress(OSError):  # MinGW's OpenMP, for one, is not found.
                    return c_cache.load(entry) or ctypes.CDLL(str(built))
    complaint = result.stderr.decode(errors="replace")[-2000:]
    if "kernels.c:" in complaint and "prelude.h" not in complaint:
        raise RuntimeError(f"the generated C is not valid:\n{complaint}")
    raise BackendUnavailableError(
        f'backend="c" needs a working C compiler, and {compiler[0]} cannot build a shared library. '
        f"Install the headers of the C library, or point CC at another compiler.\n{complaint}"
    )
