"""The programs about autograd in `cases` match eager with their backward pass compiled."""

import functools

import pytest
from cases import tensor_semantics
from harness import assert_same, observe

import minidynamo
from minidynamo import events
from minidynamo.events.lowering import GraphLowered, GraphNotLowered

CASES = [case for name, case in vars(tensor_semantics).items() if name.startswith("grad_")]


@pytest.mark.parametrize("case", CASES)
def test_same_as_eager(case):
    expected = observe(lambda: case(lambda function: function))
    with events.recording() as record:
        actual = observe(lambda: case(functools.partial(minidynamo.compile, backend="numpy")))
    assert not isinstance(actual["value"], Exception)
    assert_same(actual, expected)
    assert not [each for each in record if isinstance(each, GraphNotLowered)]
    assert "backward" in [each.level for each in record if isinstance(each, GraphLowered)]
