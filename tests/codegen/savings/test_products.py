"""A product with few rows, and a 1 x 1 convolution, go to oneDNN by a rule of sizes."""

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
    weight, bias = torch.randn(4096, 256), torch.randn(8192)[::2]
    weight[3, 4] = torch.nan
    assert uses_onednn(compiled, torch.randn(2, 8, 256), weight, bias)
    assert uses_onednn(compiled, torch.randn(256, 8).t(), weight, bias)
    is_shared, by_columns = torch.get_num_threads() > 1, weight.t().contiguous().t()
    assert uses_onednn(compiled, torch.randn(1, 256), by_columns, bias) == (is_amd and is_shared)
    assert not uses_onednn(compiled, torch.randn(1, 256), weight[:1024], bias[:1024])
    assert not uses_onednn(compiled, torch.randn(64, 256), weight, bias)
    assert not uses_onednn(compiled, torch.randn(3, 256), weight, bias)
    assert not uses_onednn(compiled, torch.randn(8, 256), weight[:512], bias[:512])
    assert uses_onednn(compiled, torch.randn(16, 256), weight[:512], bias[:512]) == is_shared
    assert not uses_onednn(compiled, torch.randn(8, 256), weight[:8], bias[:8])


def test_each_call_looks_at_its_rows_its_weight_and_torchs_switch():
    compiled, weight = minidynamo.compile(layer, dynamic=True), torch.randn(4096, 256)
    assert uses_onednn(compiled, torch.randn(8, 256), weight, None)
    weight.data.neg_()
    assert uses_onednn(compiled, torch.randn(9, 256), weight, None)
    assert not uses_onednn(compiled, torch.randn(99, 256), weight, None)
    assert minidynamo.stats().graphs == 1
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert not uses_onednn(compiled, torch.randn(8, 256), weight, None)


def is_a_product(compiled, *args, **options):
    with torch.profiler.profile() as profile:
        result = compiled(*args, **options)
    expected = F.conv2d(*args, **options)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-3)
    assert result.stride() == expected.stride() and not result._is_view()
    return any("linear_pointwise" in each.name for each in profile.events())


def images(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, True), ({"stride": 2}, True), ({"stride": (1, 3)}, True), ({"padding": 1}, False)],
)
def test_a_convolution_of_single_pixels(options, expected):
    compiled = minidynamo.compile(F.conv2d, fullgraph=True)
    weight, bias = torch.randn(2048, 1024, 1, 1)[:, ::2], torch.randn(4096)[::2]
    for shape in ((2, 512, 7, 5), (3, 512, 9, 6), (4, 512, 8, 9)):
        assert is_a_product(compiled, images(*shape), weight, bias, **options) == expected


def test_other_convolutions_stay_what_they_are():
    compiled, weight = minidynamo.compile(F.conv2d, dynamic=False), torch.randn(2048, 512, 1, 1)
    assert not is_a_product(compiled, images(1, 1024, 4, 4), weight, groups=2)
    assert not is_a_product(compiled, images(1, 512, 4, 4), weight[:8])
    assert not is_a_product(compiled, images(1, 512, 2, 2), weight)
    assert not is_a_product(compiled, images(0, 512, 4, 4), weight)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        assert not is_a_product(compiled, images(1, 512, 4, 4), weight)


def test_the_precision_of_products_is_not_that_of_convolutions():
    compiled, weight = minidynamo.compile(F.conv2d), torch.randn(2048, 512, 1, 1)
    assert is_a_product(compiled, images(1, 512, 4, 4), weight)
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert not is_a_product(compiled, images(1, 512, 4, 4), weight)
    finally:
        matmul.fp32_precision = before
