"""`config.save_policy`, `config.memory_budget` and selective checkpoints choose what is saved."""

import contextlib
import functools
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, observe
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    noop_context_fn,
)

import minidynamo
from minidynamo import ExtensionError, config

aten = torch.ops.aten
ROWS, WIDTH = 32, 8
ACTIVATION = ROWS * WIDTH * 4
calls = []


@torch.library.custom_op("saving::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    calls.append(1)
    return x * 2


noted.register_fake(torch.empty_like)
noted.register_autograd(lambda ctx, gradient: gradient * 2)


def make_inputs(rows=ROWS):
    torch.manual_seed(1)
    return [
        torch.randn(shape, requires_grad=True) for shape in ((rows, WIDTH), (WIDTH, WIDTH), WIDTH)
    ]


def layers(x, weight, bias):
    for _ in range(4):
        x = x + F.gelu(F.linear(F.layer_norm(x, [WIDTH]), weight, bias))
    return x.square().mean()


def step(function, rows=ROWS):
    inputs = make_inputs(rows)
    result = function(*inputs)
    result.sum().backward()
    return result, [each.grad for each in inputs], torch.rand(2)


def explained(function, backend="aten", fullgraph=True, dynamic=None, **switches):
    """Results, gradients and the random stream must be eager's."""
    with config.patch(**switches):
        explain = minidynamo.explain(
            function, backend=backend, fullgraph=fullgraph, dynamic=dynamic
        )
        story = explain(*make_inputs())
        assert_same(observe(step, story.compiled)["value"], observe(step, function)["value"])
    assert "op by op" not in str(story)
    return story


def recomputed(story, op):
    return len(re.findall(rf"= aten\.{op}\.default", story.text("backward")))


# A policy


@pytest.mark.parametrize("backend", ["aten", "numpy"])
def test_a_policy_has_ops_recomputed(backend):
    def keep_only_products(node):
        return "save" if node.target is aten.addmm.default else "recompute"

    story = explained(layers, backend, save_policy=keep_only_products)
    assert story.saved_bytes < explained(layers).saved_bytes * 0.6
    assert recomputed(story, "native_layer_norm") == 4 and not recomputed(story, "addmm")


def test_a_policy_has_cheap_ops_saved():
    def waves(x, weight, bias):
        return (x @ weight + bias).cos().cos().cos().sum()

    assert explained(waves, save_policy=lambda node: None).saved_bytes == ACTIVATION
    assert explained(waves, save_policy=lambda node: "save").saved_bytes == 3 * ACTIVATION


def test_a_policy_knows_the_modules_without_anybody_watching():
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())
    seen = []
    with config.patch(save_policy=lambda node: seen.append(node.meta["modules"][-1][1])):
        minidynamo.compile(model, backend="aten")(make_inputs()[0])
    assert seen == ["Linear", "GELU"]


@pytest.mark.parametrize(
    "switches", [{"save_policy": lambda node: "recompute"}, {"memory_budget": 1280}]
)
def test_random_and_custom_ops_run_once(switches):
    def function(x, weight, bias):
        return (F.dropout(noted(x @ weight + bias).tanh(), 0.5) @ weight).sin().sum()

    story = explained(function, **switches)
    calls.clear()
    with config.patch(**switches):
        step(story.compiled)
    assert calls == [1] and story.saved_bytes == ACTIVATION + ROWS * WIDTH


def test_an_overwritten_input_is_not_recomputed_from():
    def function(x, weight, bias):
        state = bias.detach().clone()
        return inner(x, weight, state) + bias.sum()

    def inner(x, weight, state):
        result = torch.addmm(state, x, weight).sin().sum()
        state.add_(1)
        return result

    compiled = minidynamo.compile(inner, backend="aten", fullgraph=True)
    want = step(function)
    with config.patch(save_policy=lambda node: "recompute"):
        got = step(lambda x, weight, bias: compiled(x, weight, bias.detach().clone()) + bias.sum())
    assert_same(got, want)


def broken(node):
    raise KeyError("oops")


@pytest.mark.parametrize(
    "switches, words",
    [
        ({"save_policy": broken}, "the save policy broken failed: KeyError"),
        ({"save_policy": lambda node: True}, 'must return "save", "recompute" or None, not True'),
        ({"save_policy": lambda: None}, "the save policy <lambda> failed: TypeError"),
        ({"memory_budget": 255}, "is 255 bytes, but the least .* is 256"),
    ],
)
def test_an_error_comes_before_any_write(switches, words):
    def function(x, count):
        count.add_(1)
        return F.dropout(x.sin())

    count = torch.zeros(())
    with config.patch(**switches), pytest.raises(ExtensionError, match=words):
        minidynamo.compile(function)(make_inputs()[0], count)
    assert count == 0


@pytest.mark.parametrize("value", [-1, 0.5, True, "1 GB"])
def test_a_budget_is_a_number_of_bytes(value):
    with pytest.raises(ValueError, match="memory_budget must be a number of bytes"):
        config.memory_budget = value


# A budget


@pytest.mark.slow
def test_a_budget_is_met_and_used():
    plain = explained(layers)
    assert explained(layers, memory_budget=plain.saved_bytes).saved_tensors == plain.saved_tensors
    for budget in (0, 2 * ACTIVATION, 5 * ACTIVATION, 9 * ACTIVATION):
        story = explained(layers, memory_budget=budget)
        assert budget - 1.5 * ACTIVATION < story.saved_bytes <= budget
    assert not recomputed(story, "addmm")  # The costly ops go last.


@pytest.mark.slow
def test_a_budget_holds_for_symbolic_sizes():
    story = explained(layers, dynamic=True, memory_budget=6 * ACTIVATION)
    with config.patch(memory_budget=6 * ACTIVATION):
        assert story.again(*make_inputs(ROWS - 3)).graph_count == 1
        assert story.again(*make_inputs(2 * ROWS)).graph_count == 2
        assert_same(step(story.compiled, 2 * ROWS), step(layers, 2 * ROWS))


# Selective checkpoints

SAVED = {aten.mm.default}


def from_a_global(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op in SAVED else CheckpointPolicy.PREFER_RECOMPUTE


def by_shape(ctx, op, *args, **kwargs):
    return op == aten.mm.default and args[0].shape[0] > 16


def every_other_product():
    counts = {False: 0, True: 0}

    def policy(ctx, op, *args, **kwargs):
        if op is not aten.mm.default:
            return CheckpointPolicy.PREFER_RECOMPUTE
        counts[ctx.is_recompute] += 1
        return counts[ctx.is_recompute] % 2 == 0

    return create_selective_checkpoint_contexts(policy)


def block(x, weight, bias):
    return (F.dropout((x @ weight + bias).tanh(), 0.5) @ weight).sin()


def selecting(policy):
    return functools.partial(create_selective_checkpoint_contexts, policy)


def checkpointed(context_fn, function=block):
    return lambda *inputs: checkpoint(
        function, *inputs, use_reentrant=False, context_fn=context_fn
    ).sum()


@pytest.mark.parametrize(
    "context_fn, products",
    [
        (selecting([aten.mm.default]), 2),
        (selecting(from_a_global), 2),
        (selecting(by_shape), 2),
        (selecting(lambda ctx, op, *args, **kwargs: "mm" in str(op)), 2),
        (every_other_product, 1),
        (selecting([]), 0),
        (noop_context_fn, 0),
    ],
)
def test_a_selective_checkpoint_is_one_graph(context_fn, products):
    story = explained(checkpointed(context_fn))
    assert story.saved_bytes == products * ACTIVATION + ROWS * WIDTH
    assert recomputed(story, "mm") == 4 + 2 - products


def test_an_op_with_several_results_is_saved():
    function = checkpointed(selecting([aten.native_layer_norm.default]), layers)
    assert not recomputed(explained(function, "numpy", dynamic=True), "native_layer_norm")


def test_a_backend_that_runs_the_graph_as_it_is_recomputes_what_eager_does():
    def products(function):
        with torch.profiler.profile() as profile:
            step(function)
        return Counter(each.name for each in profile.events())["aten::mm"]

    function = checkpointed(every_other_product)
    assert products(explained(function, "eager").compiled) == products(function)


def test_what_the_policy_reads_is_guarded(monkeypatch):
    story = explained(checkpointed(selecting(from_a_global)))
    before = story.saved_bytes
    monkeypatch.setitem(globals(), "SAVED", set())
    assert story.again(*make_inputs()).saved_bytes - before == ROWS * WIDTH


def test_without_gradients_nothing_is_asked():
    with torch.no_grad():
        story = minidynamo.explain(checkpointed(selecting(broken)), fullgraph=True)(*make_inputs())
    assert story.graph_count == 1


LEAVES_ITS_MODE_ON = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="eager keeps the policy on"
)


def writes_to_a_product(x, weight, bias):
    return (x @ weight).add_(bias).sin()


@pytest.mark.parametrize(
    "function, words",
    [
        (checkpointed(selecting(lambda ctx, op, *args, **kwargs: calls.append(op))), ""),
        pytest.param(checkpointed(selecting(broken)), "broken", marks=LEAVES_ITS_MODE_ON),
        (checkpointed(selecting([aten.mm])), "raises ValueError"),
        (checkpointed(selecting([aten.mm.default]), writes_to_a_product), "writes to the result"),
        (checkpointed(lambda: (torch.no_grad(), contextlib.nullcontext())), "context_fn"),
    ],
)
def test_what_cannot_be_traced_runs_in_eager(function, words):
    def outcome(function):
        calls.clear()
        return observe(step, function)["value"], len(calls)

    assert_same(outcome(minidynamo.compile(function)), outcome(function))
    with pytest.raises(minidynamo.GraphBreakError, match=f"checkpoint.. runs in eager.*{words}"):
        minidynamo.compile(function, fullgraph=True)(*make_inputs())


# What `saved_bytes` covers


def test_saved_bytes_says_what_it_leaves_out():
    hidden = minidynamo.disable(block)

    def halves(x, weight, bias):
        return block(hidden(x, weight, bias), weight, bias).sum()

    whole, half = explained(block), explained(halves, fullgraph=False)
    assert not whole.saved_bytes.left_out and str(whole.saved_bytes).isdecimal()
    for text in (f"{half.saved_bytes}", str(half), half.text("saved"), str(whole.diff(half))):
        assert re.search("compiled graphs only, and not .*graph break at", " ".join(text.split()))


def test_saved_bytes_says_that_a_graph_ran_several_times():
    def loop(x, weight, bias):
        for _ in range(3):
            x = (x @ weight + bias).sin()
            minidynamo.graph_break()
        return x

    assert "runs" in str(explained(loop, fullgraph=False).saved_bytes.left_out)
