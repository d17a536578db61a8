"""What other platforms do differently, with their behaviour injected into this one."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import setuptools
import torch
from torch.utils._pytree import tree_map_only

from minidynamo import extend
from minidynamo.codegen.c import c_library
from minidynamo.research import comparison
from minidynamo.rewrite.recovery import Recovery
from minidynamo.tensors import torch_private

CHECKOUT = Path(__file__).parents[2]
MPS = torch.device("mps", 0)
STORE = "int store(float *x, int threads) { *x = 7; return 0; }"

builds_c = pytest.mark.skipif(os.name != "posix" or not shutil.which("cc"), reason="needs cc")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Point CC at a shell script. Returns the file that has the arguments of its last build."""

    def use(version, script):
        path, log = tmp_path / "compiler", tmp_path / "arguments"
        start = f'[ "$1" = --version ] && echo {version} && exit\necho "$@" > {log}'
        path.write_text(f"#!/bin/bash\n{start}\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("CC", str(path))
        monkeypatch.setenv("MINIDYNAMO_CACHE_DIR", str(tmp_path / "cache"))
        return log

    return use


def stored():
    x = torch.zeros(1)
    c_library.Library(STORE).kernel("store", tensors=1)(x)
    return x.item()


# Windows


def test_windows_is_given_no_flags_or_libraries_of_unix(monkeypatch):
    options = {}
    monkeypatch.chdir(CHECKOUT)
    monkeypatch.setattr(setuptools, "setup", options.update)
    monkeypatch.setattr(sys, "platform", "win32")
    runpy.run_path("setup.py")
    found = [(each.extra_compile_args, each.libraries) for each in options["ext_modules"]]
    assert found == [(["/std:c11"], [])] * 2


def test_a_backslash_in_cc_escapes_nothing_on_windows(monkeypatch):
    gcc = r"C:\Program Files\gcc.exe"
    monkeypatch.setenv("CC", rf'"{gcc}" -IC:\include')
    with monkeypatch.context() as windows:
        windows.setattr(shutil, "which", {gcc: gcc}.get)
        windows.setattr(os, "sep", "\\")
        found = c_library.find_compiler()
    assert found == (gcc, r"-IC:\include")


def test_erf_needs_no_library_that_is_found_by_name(monkeypatch):
    from minidynamo.codegen.support import tiles
    from minidynamo.codegen.tiles import inner_loops, tile_programs

    monkeypatch.setattr(ctypes, "CDLL", None)
    monkeypatch.setattr(inner_loops, "vector_math", lambda *_: None)  # Only glibc has that.
    for name in ("erf", "erfc"):
        for dtype in (torch.float32, torch.float64):
            x = torch.linspace(-3, 3, 50, dtype=dtype)
            result = torch.empty_like(x)
            kinds = [(x.numpy().dtype.type, (0,))] * 2
            tile = tiles.tiled(kinds)(lambda x, out, name=name: getattr(tiles, name)(x, out=out))
            tile_programs.trace_program(tile)(1, (50,), ((x, (1,)), (result, (1,))))
            torch.testing.assert_close(result, getattr(torch, name)(x))


@builds_c
def test_a_library_that_builds_but_does_not_load_is_built_again_without_openmp(compiler, tmp_path):
    (tmp_path / "needs.c").write_text("extern int absent; int *use = &absent;")
    script = f'[[ " $* " = *" -fopenmp "* ]] && set -- "$@" {tmp_path}/needs.c\nexec cc "$@"'
    log = compiler("gcc", script)
    assert stored() == 7 and "-fopenmp" not in log.read_text().split()
    log.unlink()
    assert stored() == 7 and not log.exists()


@builds_c
def test_a_library_that_cannot_be_deleted_while_it_is_loaded(compiler, tmp_path, monkeypatch):
    def unlink(path, **options):
        if str(path).endswith("kernels.so"):
            raise OSError("the file is in use")
        real(path, **options)

    compiler("gcc", 'exec cc "$@"')
    real = os.unlink
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(os, "unlink", unlink)
    assert stored() == 7


# macOS and clang

APPLES_CLANG = """
[[ " $* " = *" -fopenmp "* && " $* " != *" -Xclang -fopenmp "* ]] && exit 1
for each; do [[ $each = -Xclang || $each = -Wl,-undefined,* ]] || kept+=("$each"); done
exec cc "${kept[@]}"
"""


@builds_c
def test_apples_clang_uses_the_openmp_of_torch(compiler, monkeypatch):
    log = compiler("Apple clang", APPLES_CLANG)
    monkeypatch.setattr(c_library, "_torch_has_llvms_openmp", lambda: True)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert stored() == 7
    assert "-Xclang -fopenmp -Wl,-undefined,dynamic_lookup" in log.read_text()


WARNS_FROM_A_WORKER = """
import numpy as np, pytest, torch, minidynamo

torch.set_num_threads(2)
x = torch.rand(2**18)
torch.testing.assert_close(minidynamo.compile(lambda x: x * 2 + 1, backend="c")(x), x * 2 + 1)
x = np.ones(2**18)
x[-1] = 0
with pytest.warns(RuntimeWarning, match="divide by zero"):
    minidynamo.compile(lambda x: 1 / x + 1, backend="c")(x)
assert minidynamo.stats().kernels == 2
"""


@pytest.mark.slow
@pytest.mark.every_python  # conda-forge's torch has LLVM's OpenMP, as that for macOS does.
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clangs_kernels_run_beside_torch_and_lose_no_warning():
    environment = os.environ | {"CC": "clang"}
    subprocess.run([sys.executable, "-c", WARNS_FROM_A_WORKER], env=environment, check=True)


def test_quartz_is_given_one_font_for_each_text(monkeypatch):
    from minidynamo.views import drawing

    monkeypatch.setattr(sys, "platform", "darwin")
    on_a_mac = runpy.run_path(drawing.__file__)
    source = on_a_mac["Diagram"].blank("fonts").source
    assert "fontname=Helvetica " in source and on_a_mac["CODE"] == "Courier"


# MPS


def test_autocast_of_mps_is_off_while_kernels_run():
    def generate(aten):
        return lambda *x: seen.append(torch.is_autocast_enabled("mps")) or aten(*x)

    seen, x = [], torch.ones(2)
    torch.set_autocast_enabled("mps", True)
    try:
        extend.lower(torch.fx.symbolic_trace(lambda x: (x + 1,)), [x], generate)(x)
    finally:
        torch.set_autocast_enabled("mps", False)
    assert seen == [False]


def test_the_random_stream_of_mps_is_rewound(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    snapshot = Recovery(None, {}, None, random_devices=(MPS,)).snapshot()
    first = torch.rand(3, generator=generator)
    snapshot.rewind_generators()
    assert torch.equal(torch.rand(3, generator=generator), first)


class OnMps(torch.Tensor):
    """It keeps its data on the CPU, and like the real one has no float64."""

    __torch_function__ = torch_private.no_torch_function

    def __new__(cls, data):
        if data.dtype is torch.float64:
            raise TypeError("MPS has no float64")
        self = cls._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device="meta")
        self.held = data
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.held, (args, kwargs or {}))
        leaves = kwargs.pop("device", None) == torch.device("cpu")
        result = op(*args, **kwargs)
        return result if leaves else tree_map_only(torch.Tensor, cls, result)


def test_check_mode_makes_no_float64_on_mps():
    x = torch.rand(100) + 1
    assert comparison.difference(OnMps(x + 2e-7), OnMps(x)) is None
    assert "differs in 100 of 100" in comparison.difference(OnMps(x + 1), OnMps(x))
    shaken = comparison._Noise(0, 1).shake(OnMps(x.clone())).held
    assert torch.allclose(shaken, x) and not torch.equal(shaken, x)
