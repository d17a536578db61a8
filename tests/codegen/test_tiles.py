"""The tile runner in C does what the NumPy source of a kernel says."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minidynamo.codegen.support.tiles import Tiled, fold, partials, tiled
from minidynamo.codegen.tiles import inner_loops


def steps_of(array):
    return tuple(stride // array.itemsize for stride in array.strides)


@pytest.fixture(params=["runner", "python"])
def either_way(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(Tiled, "program", None)


@pytest.mark.parametrize(
    "shape", [(), (1,), (400003,), (3, 20003), (20003, 3), (70, 90, 41), (0, 5), (2,) * 9], ids=str
)
def test_tiles_cover_each_element_once(shape, either_way):
    axes = tuple(range(len(shape)))

    @tiled(arrays=[(np.int64, axes), (int, axes)])
    def add_position(visits, position):
        np.add(visits, position, out=visits)

    visits = np.zeros(shape, np.int64)
    add_position(3, shape, (visits, steps_of(visits)), (None, steps_of(visits), 7))
    assert (visits.ravel() == np.arange(visits.size) + 7).all()


@pytest.mark.parametrize("shape", [(3000, 700), (90001, 3), (5, 70001)], ids=str)
def test_each_thread_keeps_its_own_totals(shape, either_way):
    @tiled(arrays=[(np.float32, (0, 1)), (np.float64, (1,))])
    def column_sums(x, totals):
        fold(np.add, x, out=totals)

    x = np.random.default_rng(0).integers(9, size=shape).astype(np.float32)[::-1]
    totals = partials(3, shape[1:], 0, np.float64)
    column_sums(3, shape, (x, steps_of(x)), (totals, (0, 1), 0, totals.shape[1]))
    assert (totals.sum(0)[: shape[1]] == x.sum(0, np.float64)).all()


PROGRAMS = {
    "broadcast": lambda x, w: (x * w + x[:, :1]).relu() - x[:1, 5:6],
    "gaps": lambda x, w: x[::2, 1::3] * x[1::2, 2::3].exp().flip(1),
    "transposed": lambda x, w: (x[:300, :300] + x[:300, :300].t().tanh()).half(),
    "short rows": lambda x, w: (x.view(-1, 3) * w[:3]).sum(1),
    "rows": lambda x, w: F.layer_norm(x, w.shape, w).masked_fill(w > 1, -torch.inf).softmax(1),
    "columns": lambda x, w: (x.softmax(0), (x * w).amin(0), x.view(6, 100, -1).var(1)),
    "everything": lambda x, w: (F.gelu(x).mean(), (x > w).sum(), x.tril().amax()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_runner_and_the_python_source_agree(checker, monkeypatch, name):
    tensors = torch.randn(600, 999), torch.randn(999)
    with monkeypatch.context() as patch:
        patch.setattr(Tiled, "run_in_python", None)
        from_runner = checker("numpy")(PROGRAMS[name], *tensors, unfused=None)(*tensors)
    monkeypatch.setattr(Tiled, "program", None)
    checker.assert_same(checker("numpy").compile(PROGRAMS[name], *tensors)(*tensors), from_runner)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_without_vector_math_the_loops_are_numpys(checker, monkeypatch, dtype):
    monkeypatch.setattr(inner_loops, "vector_math", lambda *_: None)
    monkeypatch.setattr(Tiled, "run_in_python", None)
    x = torch.randn(999, dtype=dtype)
    checker("numpy")(lambda x: (x.exp().log1p(), x.erf(), x.erfc(), x.abs() ** x), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, out: np.copyto(out, x * 2),
        lambda x, out: np.multiply(x, 2, out=out, where=True),
        lambda x, out: np.multiply(x, np.float64(2), out=out),
        lambda x, out: np.multiply(x, 2 if np.any(x) else 3, out=out),
    ],
)
def test_a_function_that_cannot_be_traced_runs_in_python(function):
    double = Tiled(function, [(np.float32, (0,))] * 2, [], ())
    x, out = np.arange(9, dtype=np.float32), np.empty(9, np.float32)
    double(2, (9,), (x, (1,)), (out, (1,)))
    assert double.program is None and (out == 2 * x).all()


@pytest.mark.parametrize("value, expected", [(1.0, 0), (0.0, 1), (1e-40, 2), (-1.0, 8)])
def test_an_error_on_any_thread_is_reported(value, expected, either_way):
    @tiled(arrays=[(np.float32, (0,))])
    def root_of_reciprocal(x):
        np.divide(1, x, out=x)
        np.sqrt(x, out=x)
        np.maximum(x, x, out=x)  # It clears the processor's flags.

    x = np.ones(2**18, np.float32)
    x[-1] = value
    assert root_of_reciprocal(2, x.shape, (x, (1,))) == expected
