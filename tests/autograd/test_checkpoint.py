"""`checkpoint` is speculated into a subgraph, or else runs in eager."""

import functools

import pytest
import torch
from autograd.subgraph_checks import check_breaks, check_compiled, differentiated, leaf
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


@pytest.mark.parametrize(
    "options",
    [{"preserve_rng_state": False}, {"determinism_check": "none", "early_stop": False}],
    ids=str,
)
def test_options_that_change_no_result(options):
    model = differentiated(lambda x: checkpoint(torch.sin, x * 2, use_reentrant=False, **options))
    check_compiled(model)


def test_random_numbers_that_are_not_preserved_break_the_graph():
    def model(x):
        return checkpoint(
            torch.dropout, x, 0.5, True, use_reentrant=False, preserve_rng_state=False
        )

    check_breaks(differentiated(model), "CHECKPOINT", "preserve_rng_state=False")


def reentrant(differentiate):
    def program(compile):
        weight, head, heard = leaf(4, 4), leaf(4), []
        weight.register_hook(heard.append)

        def block(y):
            return torch.dropout(y @ weight, 0.2, True).tanh(), None

        def model(x):
            for _ in range(2):
                x, _ = checkpoint(block, x.sin(), use_reentrant=True)
            return (x * head).sum()

        x = leaf(3, 4)
        return differentiate(compile(model)(x), x, head), x.grad, weight.grad, heard

    return program


@pytest.mark.parametrize("backend", ["eager", "aten"])
def test_a_reentrant_checkpoint_fills_the_gradients_of_weights_by_itself(backend):
    check_compiled(reentrant(lambda loss, x, head: loss.backward()), backend)


@pytest.mark.parametrize("backend", ["eager", "aten"])
def test_autograd_grad_cannot_pass_a_reentrant_checkpoint(backend):
    check_compiled(reentrant(lambda loss, x, head: torch.autograd.grad(loss, head)), backend)
    program = reentrant(lambda loss, x, head: torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="incompatible with .grad"):
        program(functools.partial(minidynamo.compile, backend=backend, fullgraph=True))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "model",
    [
        lambda x: checkpoint(lambda y: y * x, x.detach(), use_reentrant=True) + x,
        lambda x: checkpoint(lambda y: (y * 2, y.detach() * 3), x, use_reentrant=True),
        lambda x: checkpoint(lambda y: [y * 2], x, use_reentrant=True)[0] * x,
    ],
)
def test_a_reentrant_checkpoint_with_other_gradients_breaks_the_graph(model):
    check_breaks(differentiated(model), "CHECKPOINT", "use_reentrant=True")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_callback_inside_reads_what_was_written_between_the_passes(reentrant):
    def program(compile):
        gain, x = torch.ones(3), leaf(3)

        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, gradient):
                return gradient * gain

        def model(x):
            return checkpoint(lambda z: Scale.apply(z).sin(), x, use_reentrant=reentrant)

        y = compile(model)(x)
        gain.mul_(3)
        y.sum().backward()
        return x.grad

    check_compiled(program)
