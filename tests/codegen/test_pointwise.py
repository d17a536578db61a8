"""The kernel suite, part 1: elementwise ops, beyond the cases of `codegen/conformance/`."""

import math

import pytest
import torch
import torch.nn.functional as F

aten = torch.ops.aten

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SPECIAL = [0.0, -0.0, 0.3, -0.5, 1.0, -1.0, 1.5, 2.5, -7.25, 30.0, math.inf, -math.inf, math.nan]


def each(*functions):
    return lambda *args: tuple(function(*args) for function in functions)


def test_relu_keeps_the_zero_that_eager_keeps(check):
    check(lambda x: 1 / x.relu(), torch.tensor(SPECIAL).repeat(100), exact=True)


def test_the_least_integer_over_minus_one_does_not_trap(check):
    x = torch.tensor([-(2**63), 5] * 8)
    compiled = check.compile(lambda x, y: (x // y + 0, x % y), *check.copies([x, x]))
    quotient, rest = compiled(*check.copies([x, torch.full_like(x, -1)]))
    assert quotient.tolist() == [-(2**63), -5] * 8 and not rest.any()


def test_division_by_zero_raises_before_an_input_is_written(check):
    if check.device != "cpu":
        pytest.skip("only the CPU raises")

    def function(total, x, y):
        total.add_(1)
        return x // y

    total, x = torch.zeros(4), torch.arange(4)
    compiled = check.compile(function, total, x, x + 1)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(total, x, x.clone())
    assert compiled.kernels and not total.any()


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_every_16_bit_float_converts_exactly(check, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = every.float()
    between = ((wide[:-1].double() + wide[1:].double()) / 2).float()
    nearby = torch.cat([between, between * (1 + 2**-20), between * (1 - 2**-20), wide * 3])
    check(lambda x, y: (x.float(), y.to(dtype)), every, nearby, exact=True)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_numbers_meet_16_bit_floats_as_in_eager(check, dtype):
    def ops(x, s):
        return x + 0.3, x * 0.3, x / 0.3, x + s, x * s, s * x, x > 0.7, x == 0.7, (x * 3).sqrt()

    x = torch.cat([torch.rand(200), torch.tensor([0.7, 3e4])]).to(dtype)
    check(ops, x, torch.tensor(0.3, dtype=torch.float64), exact=check.device == "cpu")


def test_promotion(check):
    def ops(byte, long, half, single, scalar):
        mixed = byte + long, byte * 2.5, long / byte, half + single, half * long, byte + 200
        return *mixed, single + scalar, long + scalar, byte > 2.5, byte == 300, (byte > 9) + 1

    tensors = [
        torch.arange(40, 60).to(t) for t in (torch.uint8, torch.int64, torch.half, torch.float)
    ]
    check(ops, *tensors, torch.tensor(0.1, dtype=torch.float64))


ACTIVATIONS = [
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.silu, F.mish, F.softplus, F.gelu),
    *(F.hardtanh, F.hardsigmoid, F.hardswish, F.softsign, torch.tanh, torch.sigmoid),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: F.leaky_relu(x, -2.0),
    lambda x: F.softplus(x, 2, 3),
    lambda x: F.threshold(x, 0.5, 9),
]


@pytest.mark.needs("nn")
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_activations(check, dtype):
    x = torch.cat([torch.randn(99) * 4, torch.tensor([0, 100, -100, 1e4, -1e4, math.nan])])
    is_inexact = (check.device, dtype) == ("cuda", torch.float64)  # ATen's 1/6 is a float32 there.
    check(each(*ACTIVATIONS), x.to(dtype), slack=1e4 if is_inexact else 1)


@pytest.mark.needs("nn")
def test_derivatives_of_activations(check):
    def ops(grad, x):
        return (
            aten.threshold_backward(grad, x, 0),
            aten.leaky_relu_backward(grad, x, 0.1, False),
            aten.sigmoid_backward(grad, x),
            aten.tanh_backward(grad, x),
            aten.silu_backward(grad, x),
            aten.gelu_backward(grad, x),
            aten.gelu_backward(grad, x, approximate="tanh"),
            aten.softplus_backward(grad, x, 2, 5),
            aten.elu_backward(grad, 1.5, 1.1, 0.9, False, x),
            aten.elu_backward(grad, 1.5, 1.1, 0.9, True, x),
            aten.hardtanh_backward(grad, x, -1, 1),
            aten.native_dropout_backward(grad, x > 0, 1.25),
        )

    check(
        ops, torch.randn(105), torch.cat([torch.randn(100) * 3, torch.tensor([0, 1, -1, 90, -90])])
    )


@pytest.mark.needs("codegen.formulas")
def test_ops_of_three_operands(check):
    def ops(x, y, z):
        blends = x.lerp(y, 0.1), x.lerp(y, 0.9), x.lerp(y, z), x.addcmul(y, z, value=-2)
        filled = x.masked_fill(y > 0, -math.inf), (x / (y > 0)).nan_to_num(), x.frac()
        return *blends, *filled, x.addcdiv(y, z, value=0.5), x.add(y, alpha=3), x.sub(y, alpha=0.5)

    check(ops, torch.randn(50), torch.randn(50), torch.rand(50) + 0.1)


@pytest.mark.needs("codegen.formulas")
def test_made_tensors(check):
    def ops(x):
        counted = torch.arange(3, 24, 3, device=x.device)
        constants = torch.ones_like(x), x.new_full((2, 3), 7), torch.zeros_like(x, dtype=torch.half)
        return x * counted, counted, x.tril(1), x.triu(-1), torch.full_like(x, 2).erf(), *constants

    check(ops, torch.randn(2, 5, 7))


@pytest.mark.parametrize(
    "target", [pytest.param("numpy", marks=pytest.mark.needs("codegen.tiles")), "c"]
)
def test_our_own_exp_and_tanh_are_exact_to_the_last_places(checker, target):
    x = torch.cat([torch.linspace(-110, 95, 100_001), torch.randn(10**5), torch.randn(999) / 1e4])
    results = checker(target)(lambda x: (x.exp(), x.tanh()), x)(x)
    for got, want, places in zip(results, (x.double().exp(), x.double().tanh()), (1.5, 3)):
        size = want.float().abs()
        spacing = size.nextafter(torch.tensor(torch.inf)) - size
        assert ((got - want).abs() <= places * spacing)[size.isfinite()].all()
