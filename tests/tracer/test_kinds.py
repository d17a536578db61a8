"""A kind teaches the tracer a class. Without one, another library's values still work."""

from decimal import Decimal

import numpy as np
import pytest
import torch
from harness import check

import minidynamo
from minidynamo.guards.checks import Equal
from minidynamo.guards.sources import Apply
from minidynamo.tracer import registry
from minidynamo.tracer.kinds import KINDS, Kind


def scaled(x, amount):
    return x * float(amount.adjusted())


@pytest.mark.needs("polyfills")
def test_a_kind_makes_constants_of_a_class(monkeypatch):
    check(scaled, torch.ones(3), Decimal(100), breaks=None, graphs=None)
    kind = Kind(check=lambda real, source: Equal(Apply(repr, source), repr(real)))
    monkeypatch.setitem(KINDS, Decimal, kind)
    for table in (registry.PURE, registry.TARGETS):
        monkeypatch.setitem(table, id(Decimal.adjusted), Decimal.adjusted)
    check(lambda x, amount: scaled(x, amount), torch.ones(3), Decimal(100), fullgraph=True)


def writes(x, array):
    array[0] = 5
    array += np.float64(2) * len(array)
    return x.sin() * float(array.T.sum())


def crosses(x, array):
    return torch.from_numpy(np.exp(array) + x.numpy()) * np.finfo("f4").eps + torch.tensor(array)


@pytest.mark.parametrize("program", [writes, crosses])
def test_numpy_gives_its_results_with_or_without_its_kinds(program):
    ours, theirs = np.arange(3.0), np.arange(3.0)
    compiled = minidynamo.compile(program, backend="eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(torch.ones(3), ours), program(torch.ones(3), theirs))
    np.testing.assert_array_equal(ours, theirs)
