import sys
from types import SimpleNamespace

import pytest
import torch

from minidynamo.codegen import check_available, compiler
from minidynamo.errors import BackendUnavailableError, FallbackWarning


def test_without_triton_there_is_advice_and_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BackendUnavailableError, match="pip install triton"):
        check_available("triton")
    compiler._works.cache_clear()
    with pytest.warns(FallbackWarning, match="unfused") as caught:
        assert not compiler._works("triton", "cuda") and not compiler._works("triton", "cuda")
    compiler._works.cache_clear()
    assert len(caught) == 1


def without_a_c_compiler():
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    "get_target, reason",
    [
        (without_a_c_compiler, "needs a C compiler"),
        (lambda: SimpleNamespace(backend="hip"), "NVIDIA's GPUs only"),
    ],
)
def test_a_triton_that_cannot_serve_this_gpu_is_not_used(get_target, reason, monkeypatch):
    triton = pytest.importorskip("triton")
    driver = SimpleNamespace(get_current_target=get_target)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    check_available("triton")  # Its interpreter needs no driver.
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.warns(FallbackWarning, match=f"CUDA graphs run unfused.*{reason}"):
        assert not compiler._works.__wrapped__("triton", "cuda")
    driver.get_current_target = lambda: SimpleNamespace(backend="cuda")
    assert compiler._works.__wrapped__("triton", "cuda")
