"""Torch's switches, changed between two calls."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from guards.scenarios import check_scenario, outcome
from harness import collect, name_of, of_kind
from torch.nn.attention import SDPBackend, sdpa_kernel

from minidynamo import extend
from minidynamo.events.tracing import GraphCaptured
from minidynamo.tensors import global_state

SCENARIOS = []
scenario = collect(SCENARIOS)


@contextlib.contextmanager
def switched(set_to, value, before):
    set_to(value)
    try:
        yield
    finally:
        set_to(before)


def deterministic():
    return switched(torch._C._set_deterministic_algorithms, True, False)


def without_onednn():
    return switched(torch._C._set_mkldnn_enabled, False, True)


CONTEXTS = {
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "autocast": lambda: torch.autocast("cpu", torch.float16, cache_enabled=False),
    "mps": lambda: switched(lambda on: torch.set_autocast_enabled("mps", on), True, False),
    "dtype": lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
    "device": lambda: torch.device("cpu"),
    "determinism": deterministic,
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
    "onednn": without_onednn,
}


@pytest.mark.parametrize("name", CONTEXTS)
@pytest.mark.needs("autograd")
def test_a_snapshot_brings_a_switch_back_in_both_directions(name):
    from minidynamo.autograd.callbacks import switched_to

    outside = global_state.snapshot()
    with CONTEXTS[name]():
        inside = global_state.snapshot()
        with switched_to(outside):
            assert global_state.snapshot() == outside != inside
        assert global_state.snapshot() == inside
    with switched_to(inside):
        assert global_state.snapshot() == inside
    assert global_state.snapshot() == outside


def in_turn(function, contexts, *args):
    seen = []
    for context in contexts:
        with context():
            seen.append(outcome(function, *args))
    return seen


@scenario
def attention_backend_behind_another_op(compile):
    layer, x = torch.nn.MultiheadAttention(8, 2), torch.randn(3, 1, 8)
    compiled = compile(lambda x: layer(x, x, x, need_weights=False)[0])
    backends = SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION
    return in_turn(compiled, [lambda each=each: sdpa_kernel(each) for each in backends], x)


@scenario
def attention_backend_decides_the_layout(compile):
    compiled = compile(lambda q: (q + 1, F.scaled_dot_product_attention(q, q, q).stride()))
    q = torch.randn(2, 5, 4, 8).transpose(1, 2)
    return in_turn(compiled, [contextlib.nullcontext, CONTEXTS["attention"]] * 2, q)


@scenario
def determinism_fills_new_memory(compile):
    compiled, x = compile(lambda x: torch.empty_like(x) + x), torch.ones(100_000)
    return in_turn(compiled, [contextlib.nullcontext, deterministic], x)[1]


@scenario
def determinism_refuses_an_op(compile):
    compiled = compile(lambda x: x.clone().put_(torch.tensor([0]), x[:1]) + 1)
    return in_turn(compiled, [contextlib.nullcontext, deterministic], torch.ones(3))


@scenario
def onednn_decides_the_layout_of_a_convolution(compile):
    x, weight = torch.randn(2, 3, 4, 4, 4), torch.randn(3, 3, 3, 3, 3)
    x = x.contiguous(memory_format=torch.channels_last_3d)
    compiled = compile(lambda x: (y := F.conv3d(x, weight).relu(), y.stride()))
    return in_turn(compiled, [contextlib.nullcontext, without_onednn] * 2, x)


@pytest.mark.parametrize("program", SCENARIOS, ids=name_of)
def test_scenario(program):
    check_scenario(program)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_anomaly_mode_sees_every_derivative(fullgraph):
    def run(compile):
        compiled, x = compile(lambda x: x.relu().sqrt() * 0), torch.zeros(2, requires_grad=True)
        contexts = contextlib.nullcontext, lambda: torch.autograd.set_detect_anomaly(True)
        with warnings.catch_warnings(action="ignore"):
            return in_turn(lambda: torch.autograd.grad(compiled(x).sum(), x), contexts)

    check_scenario(run, fullgraph=fullgraph)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_anomaly_mode_around_the_backward_pass_alone(value):
    def run(compile):
        x = torch.full((2,), value, requires_grad=True)
        loss = compile(lambda x: x.relu().sqrt() * 0 + x)(x).sum()
        with warnings.catch_warnings(action="ignore"), torch.autograd.set_detect_anomaly(True):
            return outcome(loss.backward), x.grad

    check_scenario(run)


def test_a_switch_is_guarded_only_where_it_can_matter():
    def run(compile):
        names = "attention", "onednn", "anomaly"
        return in_turn(compile(lambda x: x + 1), [CONTEXTS[each] for each in names], torch.ones(2))

    assert len(of_kind(check_scenario(run), GraphCaptured)) == 1


def test_a_graph_without_guards_is_lowered_for_each_state():
    graph, x = torch.fx.symbolic_trace(lambda x: (x @ x,)), torch.rand(2, 2)
    lowered = extend.lower(graph, [x], lambda aten_graph: aten_graph.forward)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            torch.testing.assert_close(lowered(x)[0], x @ x)
