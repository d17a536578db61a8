import os
import shutil
from pathlib import Path

import pytest
import torch

os.environ["MINIDYNAMO_STRICT"] = "1"

import minidynamo
from minidynamo import plugins

HAS_C_COMPILER = "CC" in os.environ or any(map(shutil.which, ("cc", "gcc", "clang")))


def plugins_needed(item):
    """Those that its marks name, and that of the target which is its parameter."""
    needed = [each for mark in item.iter_markers("needs") for each in mark.args]
    assert set(needed) <= set(plugins.PLUGINS)
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    targets = [f"codegen.{parameters.get(name)}" for name in ("backend", "target", "check")]
    targets += ["codegen.triton"] if "stub_gpu" in item.fixturenames else []
    return needed + [folder for folder in targets if folder in plugins.PLUGINS]


def pytest_runtest_setup(item):
    for folder in plugins_needed(item):
        if not plugins.is_present(folder):
            pytest.skip(f"needs the plug-in {folder}")
        if folder == "codegen.c" and not HAS_C_COMPILER:
            pytest.skip("needs a C compiler")


@pytest.fixture(autouse=True, scope="session")
def kernel_caches(tmp_path_factory):
    """All runs and workers share one cache of C, whose key covers all that a library depends on."""
    os.environ["MINIDYNAMO_CACHE_DIR"] = str(Path(__file__).parents[1] / "build" / "test-kernels")
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    for name in ("__init__", "__setstate__"):  # The real torch.compile replaces them for good.
        monkeypatch.setattr(torch.nn.Module, name, getattr(torch.nn.Module, name))
    minidynamo.reset()


@pytest.fixture
def stub_gpu(monkeypatch):
    """Each Triton launch on the CPU is also bound and compiled, as it would be for a GPU."""
    pytest.importorskip("triton")
    from stub_gpu import StubGpu

    return StubGpu(monkeypatch)
