"""A bool is any byte but 0. Pillow's masks hold 255."""

import numpy as np
import pytest
import torch

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated


def mask(*shape):
    return torch.tensor([0, 0, 1, 2, 128, 255], dtype=torch.uint8)[torch.randint(6, shape)].view(
        torch.bool
    )


def test_casts_and_arithmetic(check):
    def function(a, b, x):
        casts = [a.to(dtype) for dtype in (torch.uint8, torch.int64, torch.half, torch.float64)]
        return casts, x * a, a + b, a * 3, b.t().float(), a[:, :1] * x, a[0, 0] + x

    check(function, mask(9, 40), mask(9, 40), torch.randn(9, 40))


def test_logic_and_comparisons(check):
    def function(a, b, x):
        logic = (
            a & b,
            a | b,
            a ^ b,
            ~a,
            a & b[:, :1],
            b[:, :1] | a,
            a ^ b[:, :1],
            a & True,
            a ^ True,
        )
        return logic, a == b, a != b, a < b, a == 1, torch.where(a, x, 0), torch.where(a, b, a) * 1

    check(function, mask(9, 70), mask(9, 70), torch.randn(9, 70))


@pytest.mark.needs("codegen.formulas")
def test_reductions(check):
    def function(a):
        joined = torch.cat([a, a.flip(0)])
        return a.sum(), a.sum(0), a.all(1), a.any(0), a.amax(1), a.prod(1), joined.sum(1)

    check(function, mask(40, 4))


@pytest.mark.parametrize("backend", ["numpy", "c"])
@pytest.mark.needs("arrays")
def test_masks_of_arrays(backend):
    def function(a, b, x):
        counts = (a & b).sum(), np.concatenate([a, b]).sum(1), a.mean(0), a.argmax(1)
        return (x * x * a).mean(), a.astype(np.uint8) + b, (a == b) ^ b, np.where(a, x, b), *counts

    arguments = mask(300, 400).numpy(), mask(300, 400).numpy(), np.random.rand(300, 400)
    with events.recording() as record:
        results = minidynamo.compile(function, backend=backend)(*arguments)
    assert any(isinstance(each, KernelGenerated) for each in record)
    for got, want in zip(results, function(*arguments), strict=True):
        np.testing.assert_allclose(got, want, strict=True)
