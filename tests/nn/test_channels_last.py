"""Images have their channels last between convolutions, and the caller cannot tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from comparer import assert_same
from torch import nn
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.events.lowering import GraphLowered
from minidynamo.nn import channels_last


class Network(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.norm = middle, nn.BatchNorm2d(6)
        self.first, self.second = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 6, 3, padding=1)
        self.last = nn.Conv2d(6, 4, 1)

    def forward(self, x):
        y = F.max_pool2d(self.norm(self.first(x)).tanh(), 2)
        z = self.middle(self.second, y)
        return self.last(z).sin(), z.mean((2, 3)), z.flatten(1).cumsum(1)


MIDDLES = {
    "residual": lambda layer, y: (layer(y) + y).relu(),
    "dropout": lambda layer, y: F.dropout(layer(y)) + torch.rand_like(y),
    "views": lambda layer, y: layer(y).transpose(2, 3).contiguous() * y.view(len(y), 6, 8, 8),
    "gate": lambda layer, y: y.mean((2, 3), keepdim=True).sigmoid() * layer(y),
    "pyramid": lambda layer, y: torch.cat([F.interpolate(F.avg_pool2d(layer(y), 2), 8), y]),
    "checkpoint": lambda layer, y: checkpoint(lambda y: layer(y).cos(), y, use_reentrant=False),
}


def run(model, function, x, trains):
    torch.manual_seed(0)
    x = x.clone().requires_grad_(trains)
    with torch.set_grad_enabled(trains):
        results = function(x)
    if trains:
        total = sum(each.mean() for each in results)
        results += torch.autograd.grad(total, [x, *model.parameters()])
    return results, list(model.buffers())


def count_rearranged(record):
    """Of the convolutions, and their derivatives, whose images have their channels last."""
    whole = next(each.graph_module for each in record if isinstance(each, GraphLowered))
    convolutions = [node for node in whole.graph.nodes if "aten.convolution" in str(node.target)]
    return sum(str(node.args[0].meta["val"].stride(1)) == "1" for node in convolutions)


def compare(middle, trains, batches=(4,), **options):
    theirs = Network(MIDDLES[middle]).train(trains)
    ours = copy.deepcopy(theirs)
    compiled = minidynamo.compile(ours, fullgraph=True, **options)
    with events.recording() as record:
        for x in (torch.randn(batch, 3, 16, 16) for batch in batches):
            got, want = run(ours, compiled, x, trains), run(theirs, theirs, x, trains)
            assert_same(got, want, tolerances={torch.float32: (2e-4, 2e-4)})
    return count_rearranged(record)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(channels_last, "LEAST_SAVING", -(2**40))


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("middle", MIDDLES)
def test_results_and_their_strides_are_eagers(as_if_large, middle, trains):
    assert compare(middle, trains) >= (5 if trains else 3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aten", "numpy", "c"])
def test_on_other_backends_and_with_symbolic_sizes(as_if_large, backend):
    assert compare("residual", True, (4, 5), backend=backend, dynamic=True) >= 6


def test_small_images_stay_as_they_are():
    assert compare("residual", False) == 0


def test_the_gradient_of_a_weight_of_one_pixel_has_eagers_strides(as_if_large):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1, stride=2))
    twin, x = copy.deepcopy(model), torch.randn(4, 3, 16, 16)
    with events.recording() as record:
        minidynamo.compile(twin)(x).sin().sum().backward()
    model(x).sin().sum().backward()
    assert count_rearranged(record)
    assert_same(twin[2].weight.grad, model[2].weight.grad)
    assert twin[2].weight.grad.stride() == model[2].weight.grad.stride()
