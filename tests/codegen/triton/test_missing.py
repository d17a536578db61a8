import sys

import pytest

from minidynamo.codegen import check_available, compiler
from minidynamo.errors import BackendUnavailableError, FallbackWarning


def test_without_triton_there_is_advice_and_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(BackendUnavailableError, match=r"pip install 'minidynamo\[triton\]'"):
        check_available("triton")
    compiler._works.cache_clear()
    with pytest.warns(FallbackWarning, match="unfused") as caught:
        assert not compiler._works("triton", "cuda") and not compiler._works("triton", "cuda")
    compiler._works.cache_clear()
    assert len(caught) == 1
