"""What the default backend does with NumPy calls that repeat without a loop. Nothing is timed."""

import numpy as np
import pytest
from harness import assert_same, name_of, of_kind

import minidynamo
from minidynamo import events
from minidynamo.cheap_breaks import unrolling
from minidynamo.events.tracing import FrameSkipped

pytestmark = pytest.mark.needs("arrays", "views", "codegen.tiles", "polyfills")


def pairwise(x):
    half = len(x) // 2
    return x * 2 if len(x) == 1 else pairwise(x[:half]) + pairwise(x[half:])


def windows(x):
    return list(map(lambda at: x[at : at + 3].sum() * 2, range(len(x))))


def quicksort(x):
    if len(x) <= 1:
        return x
    return np.concatenate([quicksort(x[x < x[0]]), x[x == x[0]], quicksort(x[x > x[0]])])


def frames_in_a_later_call(function, x, **options):
    compiled = minidynamo.compile(function, **options)
    assert_same(compiled(x), function(x))
    with minidynamo.watch() as calls:
        assert_same(compiled(x), function(x))
    return len(list(calls[0].walk()))


@pytest.fixture
def x():
    with minidynamo.config.patch(max_unrolled_ops=40):
        yield np.random.default_rng(0).random(64)


@pytest.mark.parametrize("function", [pairwise, windows, quicksort], ids=name_of)
def test_it_is_left_to_numpy_with_all_that_it_calls(function, x):
    with events.recording() as record:
        assert frames_in_a_later_call(function, x) == 1
    assert any("small arrays" in each.reason for each in of_kind(record, FrameSkipped))


@pytest.mark.parametrize("options", [{"fullgraph": True}, {"backend": "aten"}])
def test_whoever_asks_for_a_graph_gets_one(options, x):
    frames_in_a_later_call(pairwise, x, **options)
    assert minidynamo.stats().graphs == 1


def test_large_arrays_get_a_decision_of_their_own(monkeypatch, x):
    monkeypatch.setattr(unrolling, "LARGE_ARRAY", 100)
    frames_in_a_later_call(pairwise, x)
    assert minidynamo.stats().graphs == 0
    frames_in_a_later_call(pairwise, np.ones((64, 100)))
    assert minidynamo.stats().graphs == 1


GRID = np.ones((8, 8))


def relax(holder):
    for _ in range(60):
        u = holder[0] if holder else GRID
        u[1:-1] = (u[2:] + u[:-2]) / 2 * 0.9 + u[1:-1] * 0.1


@pytest.mark.parametrize("hold", [lambda u: [u], lambda u: {0: u}, lambda u: None])
def test_so_do_those_of_a_loop_wherever_they_are_held(monkeypatch, hold):
    compiled = minidynamo.compile(relax)
    for size in (4, 300):
        grid = np.ones((size, size))
        if hold(grid) is None:
            monkeypatch.setitem(globals(), "GRID", grid)
        compiled(hold(grid))
        assert bool(minidynamo.stats().kernels) == (size == 300)
