"""Real architectures train as one graph, with eager's gradients."""

import copy

import pytest
import torch
from lowering.architectures import ARCHITECTURES, build

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphLowered, GraphNotLowered, RanEagerly

pytestmark = pytest.mark.slow


def assert_same_step(model, twin, compiled, inputs):
    observed = []
    for module, function in ((model, model), (twin, compiled)):
        module.zero_grad()
        torch.manual_seed(1)
        output = function(**inputs)
        output.loss.backward()
        gradients = {name: each.grad for name, each in module.named_parameters()}
        observed.append((output.loss, output.logits, gradients, module.state_dict()))
    torch.testing.assert_close(observed[1], observed[0], rtol=1e-3, atol=1e-4)


def levels(record):
    assert not [each for each in record if isinstance(each, GraphNotLowered | RanEagerly)]
    return [each.level for each in record if isinstance(each, GraphLowered)]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_in_train_mode(name):
    model, make_inputs = build(name)
    twin = copy.deepcopy(model)
    compiled = minidynamo.compile(twin, backend="numpy", fullgraph=True)
    with events.recording() as record:
        assert_same_step(model.train(), twin.train(), compiled, make_inputs(2, 40))
    assert levels(record).count("forward") == 1
    first_backward = [getattr(each, "level", None) for each in record].index("backward")
    assert any(isinstance(each, KernelGenerated) for each in record[first_backward:])


@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "BertForMaskedLM", "ResNetForImageClassification"]
)
def test_one_graph_serves_many_sizes(name):
    model, make_inputs = build(name)
    twin = copy.deepcopy(model)
    compiled = minidynamo.compile(twin, backend="aten", fullgraph=True, dynamic=True)
    with events.recording() as record:
        for batch, length in [(2, 40), (3, 33), (5, 64), (7, 18)]:
            assert_same_step(model.train(), twin.train(), compiled, make_inputs(batch, length))
    assert levels(record).count("forward") == 1
