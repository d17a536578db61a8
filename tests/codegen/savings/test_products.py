"""A product with few rows goes to oneDNN, by a rule of sizes."""

import pytest
import torch
import torch.nn.functional as F

import minidynamo
from minidynamo.codegen.savings import products

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")


def layer(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def uses_onednn(function, *args):
    with torch.profiler.profile() as profile:
        result = function(*args)
    torch.testing.assert_close(result, layer(*args), rtol=1e-4, atol=1e-3, equal_nan=True)
    assert result.stride() == layer(*args).stride()
    return any("mkldnn" in each.name for each in profile.events())


@pytest.mark.parametrize("is_amd", [False, True])
def test_the_rule(monkeypatch, is_amd):
    monkeypatch.setattr(products, "_is_amd", lambda: is_amd)
    compiled = minidynamo.compile(layer, dynamic=False)
    weight, bias = torch.randn(512, 256), torch.randn(1024)[::2]
    weight[3, 4] = torch.nan
    assert uses_onednn(compiled, torch.randn(2, 8, 256), weight, bias)
    assert uses_onednn(compiled, torch.randn(256, 8).t(), weight, bias)
    assert uses_onednn(compiled, torch.randn(1, 256), weight.t().contiguous().t(), bias) == is_amd
    assert not uses_onednn(compiled, torch.randn(64, 256), weight, bias)
    assert not uses_onednn(compiled, torch.randn(8, 256), weight[:8], bias[:8])


def test_each_call_looks_at_its_rows_its_weight_and_torchs_switch():
    compiled, weight = minidynamo.compile(layer, dynamic=True), torch.randn(512, 256)
    assert uses_onednn(compiled, torch.randn(8, 256), weight, None)
    weight.data.neg_()
    assert uses_onednn(compiled, torch.randn(9, 256), weight, None)
    assert not uses_onednn(compiled, torch.randn(99, 256), weight, None)
    assert minidynamo.stats().graphs == 1
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert not uses_onednn(compiled, torch.randn(8, 256), weight, None)
