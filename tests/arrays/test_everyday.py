"""Arrays as indices of tensors, changing fill values, flags, and `errstate` as a decorator."""

import numpy as np
import pytest
import torch
from harness import assert_same, check, observe

import minidynamo


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_an_array_indexes_a_tensor(dtype, backend):
    def function(x, rows, mask):
        y = x[rows] + x[:, rows - 1].T + x[rows, rows][:, None]
        x[rows] = 0.5
        x[mask] = 2.0
        return y

    arguments = torch.randn(3, 3), np.array([2, 0], dtype), np.array([False, True, False])
    check(function, *arguments, backend=backend, fullgraph=True)


@pytest.mark.parametrize(
    "index",
    [np.array([5]), np.array(1), np.array([True, False, True]), np.arange(3)[::-1], np.ones(1)],
    ids=["out of range", "no dimensions", "mask", "negative stride", "float"],
)
def test_other_indices_act_as_in_eager(index):
    def function(x):
        return (x + 1)[index]

    x = torch.randn(3, 2)
    assert_same(observe(minidynamo.compile(function), x), observe(function, x))


@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize(("dtype", "step"), [(None, 0.5), (None, 1), (np.uint8, 40)])
def test_full_with_a_changing_value(dtype, step, backend):
    def function(x, value):
        return x + np.full(x.shape, value, dtype)

    compiled = minidynamo.compile(function, backend=backend, fullgraph=True)
    for turn in range(12):
        arguments = np.ones(3), turn * step
        assert_same(observe(compiled, *arguments), observe(function, *arguments))
    assert minidynamo.stats().graphs == 2


@pytest.mark.parametrize("x", [np.ones((2, 3)), np.ones((2, 3), order="F"), np.ones((1, 1))])
def test_flags(x):
    def function(x):
        views = x, x.T, x[:, ::2], np.broadcast_to(x, (2, *x.shape))
        flags = [each.flags for each in views]
        return x + 1, [(f.c_contiguous, f["F_CONTIGUOUS"], f["C"], f.writeable) for f in flags]

    check(function, x, fullgraph=True)


def test_flags_that_are_set_or_not_known_break_the_graph():
    def function(x):
        y = x + 1
        y.flags.writeable = False
        return y.flags.writeable, x.flags.owndata, x[1:].flags["OWNDATA"]

    check(function, np.ones(3), graphs=None, breaks=None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize("mode", ["ignore", "raise"])
def test_errstate_as_a_decorator(mode, backend):
    @np.errstate(divide=mode)
    def reciprocal(x):
        return 1 / x

    before = np.geterr()
    for function in (reciprocal, lambda x: reciprocal(x - 1) + 1):
        options = {"graphs": None, "raises": True} if mode == "raise" else {}
        check(function, np.arange(3.0), backend=backend, fullgraph=True, **options)
    assert np.geterr() == before
