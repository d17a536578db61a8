"""`checkpoint` is speculated into a subgraph, or else runs in eager."""

import pytest
import torch
from harness import assert_same, observe, of_kind
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.autograd.checkpoint import checkpoint as checkpoint_op
from minidynamo.events.tracing import GraphBreak, GraphCaptured

log = []


def gradients(function):
    x = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()
    log.clear()
    result = function(x)
    result.sum().backward()
    return result, x.grad, list(log)


def run(function, **options):
    with events.recording() as record:
        got = observe(gradients, minidynamo.compile(function, **options))
    assert_same(got["value"], observe(gradients, function)["value"])
    return record


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aten", "numpy"])
def test_the_function_becomes_a_subgraph(backend, dynamic):
    def model(x):
        bias = x.cos()

        def block(y, gain):
            inner = checkpoint(torch.sin, y * gain, use_reentrant=False)
            return {"out": torch.dropout(inner + bias, 0.5, True) * y.size(0), "given": y}

        result = checkpoint(block, x + 1, gain=2, use_reentrant=False)
        return result["out"] * result["given"]

    (event,) = of_kind(run(model, backend=backend, fullgraph=True, dynamic=dynamic), GraphCaptured)
    assert [node.target for node in event.graph_module.graph.nodes].count(checkpoint_op) == 1


def prints(x):
    print("in the block")
    return x.sin()


def appends(x):
    log.append("ran")
    return x.sin()


@pytest.mark.parametrize("block, why", [(prints, "print()"), (appends, "changes a list")])
def test_a_break_or_a_side_effect_drops_the_speculation(block, why):
    def model(x):
        return checkpoint(block, x + 1, use_reentrant=False) * 2

    record = run(model)
    (event,) = of_kind(record, GraphBreak)
    assert event.kind == "CHECKPOINT" and "runs in eager" in event.reason and why in event.reason
    assert [each.function for each in event.stack] == ["model", block.__name__]
    assert len(of_kind(record, GraphCaptured)) == 2
