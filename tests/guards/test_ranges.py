"""A number that has become symbolic, and then leaves the range that an op accepts."""

import math

import pytest
import torch
from guards.scenarios import check_scenario, outcome
from harness import of_kind

import minidynamo
from minidynamo.events.tracing import GraphCaptured


def fill_row(x, n):
    x[0] = n
    return x * 2


OPS = {
    "operand": lambda x, n: (x + n) * 2,
    "computed operand": lambda x, n: (x + n * n * n) * 2,
    "alpha": lambda x, n: x.add_(x * 2, alpha=n),
    "fill": lambda x, n: x.masked_fill(x > 0, n) * 2,
    "clamp": lambda x, n: x.clamp(max=n) * 2,
    "where": lambda x, n: torch.where(x > 0, x, n) * 2,
    "full": lambda x, n: torch.full_like(x, n) + x,
    "setitem": fill_row,
    "comparison": lambda x, n: (x < n) & (x > 0),
    "tensor": lambda x, n: torch.tensor(n) * x,
}
NUMBERS = {
    torch.float32: (2.0, 3.0, 1e39, -1e39, math.inf, math.nan, 4.0),
    torch.float16: (2.0, 3.0, 1e5, 1e39, 4.0),
    torch.int64: (2, 3, 2**40, 2**63, 2**70, -(2**70), 4),
    torch.uint8: (2, 3, -1, -1000, 300, 4),
}


def check_range(name, dtype, backend, length):
    def run(compile):
        compiled, seen = compile(OPS[name]), []
        for number in NUMBERS[dtype]:
            x = (torch.arange(length) % 3).to(dtype)
            seen.append((outcome(compiled, x, number), x))
        return seen

    with minidynamo.config.patch(recompile_limit=16):
        check_scenario(run, backend)


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_errors_and_unwritten_inputs_are_eagers(name, dtype):
    check_range(name, dtype, "numpy", 6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_in_c_kernels(name, dtype):
    check_range(name, dtype, "c", 6)


def test_numbers_in_range_share_a_graph():
    def run(compile):
        compiled = compile(OPS["alpha"])
        return [compiled(torch.ones(3), rate) for rate in (0.1, 0.2, -3.0, 1e30, 0.0)]

    assert len(of_kind(check_scenario(run), GraphCaptured)) == 2
