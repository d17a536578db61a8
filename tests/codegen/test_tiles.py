"""The loop over the tiles of a NumPy kernel, in Python and in the tile runner."""

import numpy as np
import pytest

from minidynamo.codegen.support.tiles import Tiled, fold, partials, tiled


def steps_of(array):
    return tuple(stride // array.itemsize for stride in array.strides)


@pytest.fixture(params=[pytest.param("runner", marks=pytest.mark.needs("codegen.tiles")), "python"])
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
