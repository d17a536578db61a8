"""Rules at the edges: constant and huge rows, odd options, and what ATen does with 16 bits."""

import math

import pytest
import torch
import torch.nn.functional as F

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated

aten = torch.ops.aten

EDGES = torch.tensor([0, -0.0, 0.25, -2, 3, 100, -100, 1e-30, 3e38, math.inf, -math.inf, math.nan])


def constant_rows(length, dtype, *values):
    return torch.tensor(values, dtype=dtype)[:, None].repeat(1, length)


@pytest.mark.needs("nn")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [7, 771])
def test_a_constant_row_normalizes_to_zero(check, dtype, length):
    def function(x):
        grouped = F.group_norm(x[:, None], 1)
        return *torch.native_layer_norm(x + 1, [length], None, None, 1e-5), grouped

    check(function, constant_rows(length, dtype, 0.1, -1000.1, 7654.321, 3e9 + 256, 1e17))


@pytest.mark.needs("nn")
def test_a_row_whose_variance_overflows_normalizes_to_zero(check):
    x = constant_rows(23, torch.float32, 0, 1, -5)
    x[:, 12] = torch.tensor([1e20, -1e30, 3e38])
    check(lambda x: (F.layer_norm(x, [23]),), x)


@pytest.mark.needs("nn")
def test_a_row_far_from_zero_keeps_its_digits(check):
    x = 1e5 + torch.randint(-4, 5, (6, 2048)) / 4
    (got,) = check.compile(lambda x: (F.layer_norm(x, [2048]),), *check.copies([x]))(
        *check.copies([x])
    )
    half_a_step = 2**-8 / x.std()
    assert (got.cpu() - F.layer_norm(x.double(), [2048])).abs().max() < 1.1 * half_a_step


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.needs("codegen.formulas")
def test_equal_numbers_have_no_variance(check, dtype):
    x = constant_rows(45, dtype, 0.1, 1 / 3, -1e9 - 0.7, torch.finfo(dtype).max / 2, math.inf)
    check(lambda x: (*torch.var_mean(x, 1), x.t().std(0, correction=0)), x, exact=True)


def test_16_bit_results_of_wider_terms(check):
    def function(x):
        means = [x.mean(1, dtype=dtype) for dtype in (torch.float16, torch.bfloat16)]
        return *means, x.int().mean(1, dtype=torch.float16), x.sum(1, dtype=torch.float16)

    check(function, torch.tensor([[1e5, 2 - 1e5], [1001.2, -1000]]).repeat(1, 20))


def test_aten_keeps_what_it_rounds_at_each_step(check):
    def function(x):
        return (x + 1).prod(1), F.mse_loss(x, -x), F.huber_loss(x, x * 0, delta=500.0)

    x = torch.tensor([[300.0, 300, -0.999, -0.999], [1, 2, 3, 4]]).half()
    check(function, x, unfused=["prod", "mse_loss", "huber_loss"])


@pytest.mark.needs("nn")
@pytest.mark.parametrize("beta, limit", [(0, 20), (-3, 1e30), (1e-40, 1), (1e25, 1e30), (2, -1)])
def test_softplus_with_odd_options(check, beta, limit):
    def function(x):
        return F.softplus(x, beta, limit), aten.softplus_backward(x * 0 + 2, x, beta, limit)

    check(function, EDGES)


@pytest.mark.needs("nn")
def test_long_rows_get_what_atens_vector_loops_give(check):
    def function(grad, x):
        slopes = aten.elu_backward(grad, 2, 1, 1, False, x), aten.hardtanh_backward(grad, x, -1, 1)
        return *slopes, x % 0.1, x.fmod(grad), x % 3

    unfused = ["remainder", "fmod"] if check.device == "cpu" else []
    check(function, torch.rand(192), EDGES.repeat(16), unfused=unfused)


@pytest.mark.parametrize("backend", ["numpy", "c"])
def test_options_that_change_between_calls(backend):
    def function(x, option):
        return (x - 0) ** option + 1, F.softplus(x, option) * 2

    compiled = minidynamo.compile(function, backend=backend, fullgraph=True)
    with events.recording() as record:
        for option in (1.25, 3.5, -0.5, 0.5, 0.0, -2.0):
            torch.testing.assert_close(
                compiled(EDGES, option), function(EDGES, option), equal_nan=True
            )
    assert any(isinstance(each, KernelGenerated) for each in record)


@pytest.mark.parametrize("dtype, width", [(torch.float32, 1e-3), (torch.float64, 1e-8)], ids=str)
def test_rounding_does_not_lead_out_of_a_range(check, dtype, width):
    def function(x, powers):
        beyond = (x.sin().abs() > 1) | (x.cos().abs() > 1)
        return beyond.sum(), x[:50].sin(), x[:50].cos(), powers.log10().floor()

    peaks = torch.randint(-3, 4, (30_000,)).double() * math.pi / 2
    x = (peaks + torch.randn_like(peaks) * width).to(dtype)
    x[:2] = torch.tensor([math.nan, math.inf])
    check(function, x, torch.tensor([10.0**n for n in range(-10, 11)], dtype=dtype))
