"""Which guards get a line of their own."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import minidynamo
from minidynamo.views.folding import Fold, fold, shorten

SCALE = 3


def guard_lines(function, *inputs):
    explanation = minidynamo.explain(function, backend="eager")(*inputs)
    torch.testing.assert_close(explanation.result, function(*inputs))
    assert explanation.graph_count == 1
    section = re.search(r"^Guards \(.*?\n\n", str(explanation), re.MULTILINE | re.DOTALL)[0]
    return explanation, [line.strip() for line in section.strip().splitlines()]


def test_one_linear_takes_ten_lines():
    explanation, lines = guard_lines(nn.Linear(3, 4), torch.randn(2, 3))
    assert len(lines) <= 10 < len(explanation.guards)
    assert "self.weight: Parameter float32[4, 3], strides (3, 1), cpu, requires grad" in lines
    assert "input: Tensor float32[2, 3], strides (3, 1), cpu" in lines
    assert [line.startswith("+") for line in lines[-4:]] == [False, True, True, True]


def test_what_the_users_line_read_is_shown_under_that_line():
    def function(x, options, layer):
        y = x * SCALE
        return layer(y) if options["mode"] == "on" else y

    _, lines = guard_lines(function, torch.ones(3), {"mode": "on"}, nn.Dropout(0.25).eval())
    first, second = [number for number, line in enumerate(lines) if line.startswith("#")][:2]
    assert lines[first].endswith("y = x * SCALE") and "SCALE == 3" in lines[first:second]
    expected = {"options['mode'] == 'on'", "layer.p == 0.25", "layer.training is False"}
    assert expected <= set(lines[second:])
    assert not [line for line in lines if "hooks" in line and not line.startswith("+")]


def test_every_guard_is_shown_or_counted_and_all_can_be_had_in_full():
    explanation, _ = guard_lines(nn.Sequential(nn.Linear(3, 4), nn.ReLU()), torch.randn(2, 3))
    shown, folded = fold(explanation.guards)
    tensors = 3  # The line of each also stands for the guard on its type.
    assert len(shown) + folded.total() + tensors == len(explanation.guards)
    assert set(folded) == set(Fold) - {Fold.CONSTANTS}
    assert all(str(guard) in explanation.text("guards") for guard in explanation.guards)


@pytest.mark.needs("cheap_breaks")
def test_what_a_break_assumes_of_its_callee_is_folded():
    def log(x):
        print(x)

    def function(x):
        y = x + 1
        log(y)
        return y

    explanation = minidynamo.explain(function, backend="eager")(torch.ones(2))
    assert "reads_callers_locals" in explanation.text("guards")
    assert "reads_callers_locals" not in str(explanation)


def test_an_array_takes_one_line():
    frozen = np.ones((2, 3), np.float32)
    frozen.flags.writeable = False
    _, lines = guard_lines(lambda a, b: a + b, frozen, np.ones(3))
    assert [line for line in lines[1:] if line[0] not in "#+"] == [
        "a: ndarray float32[2, 3], strides (12, 4), not writeable",
        "b: ndarray float64[3], strides (8,)",
    ]


def test_a_long_list_is_cut_short():
    _, lines = guard_lines(sum, [torch.ones(2) for _ in range(100)])
    assert len(lines) < 60 and any(line.endswith("more like these") for line in lines)


@pytest.mark.parametrize(
    "expression, short",
    [
        ("self._modules['h']._modules['0']._parameters['bias'].dim()", "self.h[0].bias.dim()"),
        ("lookup(Block, 'forward').__globals__['math'].pi == 3", "math.pi == 3"),
        ("G['NAME'] == \"G['x']._modules['y']\"", "NAME == \"G['x']._modules['y']\""),
    ],
)
def test_sources_are_spelled_as_the_user_would(expression, short):
    assert shorten(expression) == short
