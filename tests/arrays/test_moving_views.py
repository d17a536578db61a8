"""After a break, an index that changes stays a symbol if it only says where a view lies."""

import numpy as np
import pytest
import torch
from harness import assert_same, check, collect, name_of, of_kind

import minidynamo
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import GraphBreak, Recompiled

TURNS = []
turn = collect(TURNS)


def in_a_loop(body, indices):
    def program(a):
        results = []
        for k in indices:
            minidynamo.graph_break()
            results = [body(a, k), results]
        return results

    return program


def data():
    return np.random.default_rng(0).random((20, 20))


@turn
def row(a, k):
    return a[k] * 2 + a[k - 1]


@turn
def column(a, k):
    a[:, k] = a[:, k - 1] * 0.5 + a[..., k + 1]


@turn
def window(a, k):
    return (a[None, k : k + 6, k + 1 : k + 6] ** 2).sum()


@turn
def update(a, k):
    a[k] += a[k + 1] * 2
    a[k] *= a[k] + 1
    return a[k] - a[3]


@turn
def meeting_a_fixed_row(a, k):
    a[k] = a[0] * 2 + 1
    first = a[1] + 1
    a[2] = a[k] * 3
    return first, a[k] + a[9 - k]


@turn
def of_an_array_made_here(a, k):
    b = a * 2 + 1
    b[k] = b[k + 1] * b[1]
    return b[k] + b[k][k], b[k : k + 2]


@turn
def view_of_a_view(a, k):
    part = a[k : k + 2].T
    part[k] = part[k + 1] * 2
    return part[::2] + 1, part


@turn
def element(a, k):
    a[k, k + 1] = a[k, k] * 2
    return a * a[k, k + 1] + 1


@pytest.mark.parametrize("body", TURNS, ids=name_of)
def test_one_graph_serves_every_index(body):
    record = check(in_a_loop(body, range(10)), data(), backend="numpy", graphs=2, breaks=1)
    assert of_kind(record, KernelGenerated) and len(of_kind(record, Recompiled)) == 1


@pytest.mark.parametrize("body", [row, column, window, update, element], ids=name_of)
@pytest.mark.parametrize("last", [19, 20, -1, -2, -20, -21])
def test_at_and_past_the_ends(body, last):
    program = in_a_loop(body, (1, 2, 3, last, 4))
    check(program, data(), backend="numpy", graphs=None, breaks=None, raises=True, calls=1)


def test_the_default_needs_no_break_for_it():
    compiled, ours, theirs = minidynamo.compile(update), data(), data()
    for k in range(15):
        assert_same((compiled(ours, k), ours), (update(theirs, k), theirs))
    assert (minidynamo.stats().graphs, minidynamo.stats().graph_breaks) == (2, 0)


@pytest.mark.parametrize("body", [lambda a, k: a[:k] + 1, lambda a, k: a[: k % 17] + 1])
def test_a_slice_whose_size_changes_fixes_the_index(body):
    program = in_a_loop(body, range(1, 13))
    record = check(program, data(), graphs=None, breaks=None)
    assert any(each.kind == "CHANGING_VALUE" for each in of_kind(record, GraphBreak))


def test_a_tensor_made_of_such_a_view_shares_its_memory():
    def body(a, k):
        torch.from_numpy(a[k]).numpy()[:] = a[k + 1] * 2
        return a[1] + a[k]

    check(in_a_loop(body, range(8)), data(), backend="numpy", graphs=None, breaks=None)
