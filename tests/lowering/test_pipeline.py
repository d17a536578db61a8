"""Graphs without gradients: their results, the state that they run in, and what is removed."""

import gc
import operator
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from lowering.checks import assert_same, check, checking_compiler, graph_of, lowered

from minidynamo.lowering import lower, pipeline
from minidynamo.tensors import enter_inference_mode, exit_inference_mode


def matrices():
    return torch.randn(4, 6), torch.randn(4, 6)


def test_results_alias_as_in_eager():
    def program(x, y):
        z = x + y
        return x, x[1:], x.detach(), z.t(), z[0], z, z, x * 1, *z.split(3, 1), x[None] @ y.t(), 3

    check(program, matrices)


def test_repeated_and_dead_ops_are_removed():
    def program(x, y):
        x.exp()
        return ((x + y).sin() * (x + y).sin() + (x + 1) * (x + 1.0),)

    ops = check(program, matrices).ops("aten")
    assert (ops.count("sin"), ops.count("exp"), ops.count("add")) == (1, 0, 4)


def test_equal_results_stay_two_tensors():
    def program(x, y):
        return (
            x + y,
            x + y,
            (x * y)[0],
            (x * y)[0],
            x[None] @ y.t(),
            x[None] @ y.t(),
            *x.max(0),
            *x.max(0),
        )

    check(program, matrices)


def test_unused_random_numbers_are_still_drawn():
    def program(x, y):
        torch.rand(5)
        return (torch.rand_like(x) - torch.rand_like(x),)

    assert check(program, matrices).ops("aten").count("rand_like") == 2


@pytest.mark.parametrize(
    "failing, error",
    [
        (lambda n: torch.ones(3)[n + 3], IndexError),
        (lambda n: 1 // n, RuntimeError),
        (lambda n: F.embedding(n - 1, torch.ones(3, 2)), IndexError),
        (lambda n: torch.linalg.cholesky(n.float().view(1, 1)), torch.linalg.LinAlgError),
    ],
)
def test_unused_op_still_raises(failing, error):
    def program(n):
        failing(n)
        return (n + 1,)

    with pytest.raises(error):
        lowered(program, torch.tensor([0]))(torch.tensor([0]))


def test_constants_are_new_in_each_call():
    compiled = lowered(lambda: (torch.tensor([1.0, 2.0]), torch.tensor(3)))
    for each in compiled():
        each.zero_()
    assert [each.tolist() for each in compiled()] == [[1.0, 2.0], 3]


def test_autocast_at_entry_becomes_explicit_casts():
    def program(x, y):
        with torch.autocast("cpu", enabled=False):
            exact = x @ y.t()
        return exact, x @ y.t()

    with torch.autocast("cpu"):
        assert "_to_copy" in check(program, matrices).ops("aten")


@pytest.mark.parametrize("outside", [False, True])
def test_inference_mode(outside):
    def program(x, y):
        token = enter_inference_mode(not outside)
        z = F.linear(x, y).relu_()
        exit_inference_mode(token)
        return z, x[0]

    inputs = matrices()
    with torch.inference_mode(outside):
        check(program, lambda: inputs)


def test_results_from_both_sides_of_inference_mode():
    def program(x, y):
        with torch.inference_mode():
            z = x + y
        return z, z + 1

    assert "inference mode" in check(program, matrices, may_refuse=True).refusals[0]


def test_state_is_restored_when_lowering_gives_up():
    graph_module = graph_of(lambda x: (x.nonzero(),), [torch.ones(3)])
    graph = graph_module.graph
    _, call, output = graph.nodes
    for before, enabled in [(call, False), (output, True)]:
        with graph.inserting_before(before):
            graph.call_function(torch._C._set_grad_enabled, (enabled,))
    graph_module.recompile()
    function = lower(graph_module, [torch.ones(3)], checking_compiler)
    assert torch.is_grad_enabled()
    assert function(torch.tensor([0.0, 2.0, 0.0]))[0].tolist() == [[1]]


@pytest.mark.needs("nn")
def test_symbolic_sizes_and_numbers():
    def program(x, step, rate):
        rows = x.size(0)
        y = torch.add(x * rate, torch.arange(x.size(1)) + step, alpha=rate / 2)
        return y.view(rows * x.size(1))[1:], x.narrow(0, step, 1), rows // 2 + step, rate**2

    compiled = check(program, lambda: (torch.randn(4, 6), 1, 0.5), symbolic=True)
    assert not compiled.shape_env.fixed
    assert_same(program, compiled, lambda: (torch.randn(7, 3), 5, 0.125))


@pytest.mark.needs("research")
def test_graph_from_another_tracer_follows_its_inputs():
    graph_module = torch.fx.symbolic_trace(lambda x, n: (x.view(-1) * n + x.size(0),))
    function = lower(graph_module, [torch.ones(2, 3), 2], checking_compiler)
    assert function != graph_module.forward
    for inputs in [(torch.ones(2, 3), 2), (torch.ones(5, 2), 3)]:
        torch.testing.assert_close(function(*inputs), graph_module(*inputs))


def test_graph_that_needs_gradients_runs_as_it_is_without_the_plug_in(monkeypatch):
    monkeypatch.setattr(pipeline.LOWERINGS, "find", lambda need: None)
    make_inputs = lambda: (torch.randn(3, requires_grad=True),)  # noqa: E731
    compiled = check(lambda x: (x.sin(),), make_inputs, may_refuse=True)
    assert compiled.refusals == ["it needs a plug-in for gradients"]


def test_plain_graph_has_no_wrapper():
    inputs = matrices()
    compiled = object()
    assert lower(graph_of(lambda x, y: (x + y,), inputs), inputs, lambda _: compiled) is compiled


def test_nodes_have_values_and_stack_traces():
    (graph,) = lowered(lambda x, y: (x.t().max(0)[0] + y[:, 0],), *matrices()).graphs("aten")
    calls = [node for node in graph.nodes if node.op == "call_function"]
    assert operator.getitem in [node.target for node in calls]
    assert all("test.py" in node.stack_trace and "val" in node.meta for node in calls)


@pytest.mark.parametrize(
    "needs_grad", [False, pytest.param(True, marks=pytest.mark.needs("autograd"))]
)
def test_no_input_is_kept_alive(needs_grad):
    x = torch.randn(3, requires_grad=needs_grad)
    compiled = lowered(lambda x: (x.sin(),), x)
    compiled(x)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.needs("autograd")
def test_neither_dynamo_nor_sympy_is_imported():
    program = """
import sys, torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule
from minidynamo.lowering import lower
from minidynamo.tensors import FakeMode

def layer(x, weight):
    y = F.dropout(F.layer_norm(F.linear(x, weight), (8,)).relu_())
    return y.sum(), y[1:]

mode, graph = FakeMode(), Graph()
inputs = torch.randn(3, 8, requires_grad=True) * 2, torch.randn(8, 8, requires_grad=True)
sizes = {0: mode.shape_env.new_symbol("rows", 3, True)}, None
for name, real, symbolic in zip("xw", inputs, sizes):
    graph.placeholder(name).meta["example_value"] = mode.from_real(real, symbolic)
graph.output(graph.call_function(layer, tuple(graph.nodes)))
graph_module = GraphModule(torch.nn.Module(), graph)
graph_module.meta["fake_mode"] = mode
loss, _ = lower(graph_module, inputs, lambda aten: aten.forward)(*inputs)
loss.backward()
heavy = "sympy", "torch._dynamo", "torch._inductor", "torch._functorch.aot_autograd"
print(loss.grad_fn.name(), [name for name in heavy if name in sys.modules])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "CompiledBackward []\n", result.stderr
