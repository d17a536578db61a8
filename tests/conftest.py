import os

import pytest

os.environ["MINIDYNAMO_STRICT"] = "1"

import minidynamo
from minidynamo import plugins


def pytest_runtest_setup(item):
    for folder in (each for mark in item.iter_markers("needs") for each in mark.args):
        assert folder in plugins.PLUGINS
        if not plugins.is_present(folder):
            pytest.skip(f"needs the plug-in {folder}")


@pytest.fixture(autouse=True, scope="session")
def private_kernel_caches(tmp_path_factory):
    for name in ("MINIDYNAMO_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))


@pytest.fixture(autouse=True)
def fresh_compiler():
    minidynamo.reset()


@pytest.fixture
def stub_gpu(monkeypatch):
    """Each Triton launch on the CPU is also bound and compiled, as it would be for a GPU."""
    pytest.importorskip("triton")
    from stub_gpu import StubGpu

    return StubGpu(monkeypatch)
