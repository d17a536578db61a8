"""A backend that records the graph on real inputs keeps their sizes, so it is called for each."""

import copy
import gc
import weakref

import pytest
import torch
from harness import assert_same, collect, name_of
from torch.fx.experimental.proxy_tensor import make_fx

import minidynamo
from minidynamo import extend

RECORDING, PLAIN = [], []
SIZES = (3, 4, 5, 6, 4, 5)


@collect(RECORDING)
def with_make_fx(graph, inputs):
    return make_fx(graph)(*inputs)


@collect(RECORDING)
def before_dispatch(graph, inputs):
    return make_fx(graph, pre_dispatch=True)(*inputs)


@collect(RECORDING)
def on_fakes_by_an_interpreter(graph, inputs):
    return make_fx(torch.fx.Interpreter(graph).run, tracing_mode="fake")(*inputs)


@collect(RECORDING)
def on_an_edited_copy(graph, inputs):
    twin = copy.deepcopy(graph)
    graph.graph.output_node().args = ((),)
    graph.recompile()
    return make_fx(twin)(*inputs)


@collect(RECORDING)
def at_the_first_call(graph, inputs):
    made = []

    def run(*inputs):
        made[:] = made or [make_fx(graph)(*inputs)]
        return made[0](*inputs)

    return run


def with_jit_trace(graph, inputs):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    return torch.jit.trace(graph, inputs, check_trace=False)


def with_aot_autograd(graph, inputs):
    from functorch.compile import nop
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=nop)(graph, inputs)


@collect(PLAIN)
def wrapper(graph, inputs):
    graph(*inputs)
    return lambda *inputs: graph(*inputs)


@collect(PLAIN)
def interpreter(graph, inputs):
    return torch.fx.Interpreter(torch.fx.Transformer(graph).transform()).run


@collect(PLAIN)
def delegating(graph, inputs):
    return minidynamo.get_backend("numpy", check=True)(graph, inputs)


@collect(PLAIN)
def lowering(graph, inputs):
    return extend.lower(graph, inputs, compiler=lambda lowered: lowered.forward)


def with_torch_compile(graph, inputs):
    return torch.compile(graph, backend="eager")


def by_size(x, _):
    return x.sum() / x.shape[0] + x[: len(x) // 2].sum() * (x.shape[0] ** 0.5)


def by_number(x, n):
    return x[:2].sum() * n + 1 / (n + 0.5)


def calls_of(backend, function, arguments):
    calls = []

    def counting(graph, inputs):
        calls.append(None)
        return backend(graph, inputs)

    compiled = minidynamo.compile(function, backend=counting)
    for x, n in arguments:
        got, want = compiled(x, n), function(x, n)
        assert_same(got, want)
        assert_same(torch.autograd.grad(got, x), torch.autograd.grad(want, x))
    return len(calls)


def with_sizes(sizes):
    return [(torch.randn(size, 2, requires_grad=True), 0) for size in sizes]


def slow(backend):
    return pytest.param(backend, marks=pytest.mark.slow)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "backend", [*RECORDING, with_jit_trace, slow(with_aot_autograd)], ids=name_of
)
def test_a_recording_backend_is_called_for_each_size(backend):
    assert calls_of(backend, by_size, with_sizes(SIZES)) == len(set(SIZES))


@pytest.mark.parametrize("numbers", [SIZES, (0.5, 1.5, 0.0, -0.0, 1.5)])
@pytest.mark.parametrize("backend", [*RECORDING, slow(with_aot_autograd)], ids=name_of)
def test_and_for_each_number(backend, numbers):
    x = torch.randn(4, requires_grad=True)
    assert calls_of(backend, by_number, [(x, n) for n in numbers]) == 4


@pytest.mark.parametrize("backend", PLAIN, ids=name_of)
def test_any_other_backend_keeps_its_one_symbolic_graph(backend):
    assert calls_of(backend, by_size, with_sizes(range(4, 10))) == 2


@pytest.mark.slow
def test_a_backend_may_hand_the_graph_to_the_real_compiler():
    assert calls_of(with_torch_compile, by_size, with_sizes(SIZES)) >= 2


def test_past_the_limit_the_graph_runs_as_it_was_traced():
    with (
        minidynamo.config.patch(recompile_limit=3),
        pytest.warns(minidynamo.RecompileLimitWarning, match="one set of sizes") as caught,
    ):
        assert calls_of(with_make_fx, by_size, with_sizes(range(4, 12))) == 1 + 3
    assert [each.category for each in caught].count(minidynamo.RecompileLimitWarning) == 1


def test_the_compiled_graph_does_not_keep_the_backend_alive():
    backend = lambda graph, inputs: graph.forward
    minidynamo.compile(by_size, backend=backend, dynamic=True)(torch.ones(4), 0)
    backend = weakref.ref(backend)
    gc.collect()
    assert backend() is None
