"""Check mode names what is wrong, and is silent about what is right."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check

import minidynamo
from minidynamo import extend

aten = torch.ops.aten


def failure(function, *args, backend="numpy", **options):
    with pytest.raises(minidynamo.CheckError) as caught:
        minidynamo.compile(function, backend=backend, check=True, **options)(*args)
    return caught.value


def chain(x):
    y = torch.exp(x) + 1
    z = torch.sin(y)
    return (z @ z.t()).relu() * 3


def harmless(_):
    pass


def wrong_graph(module):
    for node in module.graph.nodes:
        node.target = {torch.sin: torch.cos, aten.sin.default: aten.cos.default}.get(
            node.target, node.target
        )


def wrong_loops(kernel):
    for number in kernel.numbers_of("sin"):
        kernel.body[number] = replace(kernel.body[number], op="cos")


@pytest.mark.parametrize("level", ["torch", "aten", "loops"])
def test_the_first_wrong_pass_is_named_with_its_node_and_line(level):
    wrong = wrong_loops if level == "loops" else wrong_graph
    error = failure(chain, torch.randn(5, 7), passes={level: [harmless, wrong, harmless]})
    assert (error.culprit_pass, error.node) == (wrong.__name__, "sin")
    assert error.location.source == "z = torch.sin(y)" and error.location.source in str(error)
    assert error.kernel == ("fused_exp_add_sin_0" if level == "loops" else None)


def test_a_wrong_kernel_is_named_even_if_it_is_only_slightly_wrong():
    with extend.temporarily():
        extend.elementwise(aten.sin.default)(lambda x: extend.apply("sin", x) * 1.001)
        error = failure(chain, torch.randn(5, 7))
    assert (error.culprit_pass, error.node, error.kernel) == (None, "sin", "fused_exp_add_sin_0")


def test_a_wrong_backward_kernel_is_named_with_the_forward_line():
    with extend.temporarily():
        extend.elementwise(aten.cos.default)(lambda x: extend.apply("sin", x))
        error = failure(chain, torch.randn(5, 7, requires_grad=True))
    assert error.node == "cos" and "backward graph" in str(error)
    assert error.location.source == "z = torch.sin(y)"


def test_a_pass_that_only_spoils_a_gradient_is_caught():
    def detaches(module):
        (node,) = module.graph.find_nodes(op="call_function", target=torch.sin)
        with module.graph.inserting_before(node):
            node.args = (module.graph.call_method("detach", node.args),)

    x = torch.randn(5, requires_grad=True)
    error = failure(lambda x: torch.sin(x) + x, x, passes={"torch": detaches})
    assert "the gradient of x differs" in str(error) and error.culprit_pass == "detaches"
    assert error.location is not None and x.grad is None


def erasing(name):
    def erases(module):
        module.graph.erase_node(next(n for n in module.graph.nodes if n.name == name))

    return erases


@pytest.mark.parametrize("level, name", [("torch", "add_"), ("aten", "copy_")])
def test_a_lost_write_is_caught_and_the_input_is_left_alone(level, name):
    def f(x, y):
        x.add_(1)
        return y * 2

    x = torch.zeros(4)
    error = failure(f, x, torch.ones(4), passes={level: erasing(name)})
    assert "the input x differs" in str(error) and error.location.source == "x.add_(1)"
    assert not x.any()


def test_a_lost_draw_is_caught():
    def f(x):
        torch.rand(3)
        return x + 1

    error = failure(f, torch.ones(4), passes={"aten": erasing("rand")})
    assert "random generator" in str(error) and error.node == "rand"


def test_a_wrong_backend_is_named_and_every_call_is_checked():
    def clamps(graph, example_inputs):
        return lambda x: (graph.forward(x)[0].clamp(max=5),)

    compiled = minidynamo.compile(lambda x: x * 2, backend=clamps, check=True)
    assert compiled(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(minidynamo.CheckError, match="backend clamps .* node mul .* should be 6"):
        compiled(torch.full((3,), 3.0))


def test_effects_happen_once():
    def f(x, counter, mask):
        counter[1:].add_(1)
        print("hello")
        return F.dropout(x, 0.5).masked_fill(mask, 0) + torch.rand(1)

    inputs = torch.randn(8, 8).t(), torch.zeros(3), torch.eye(8, dtype=torch.bool)
    check(f, *inputs, backend="numpy", check=True, graphs=2, breaks=1)


def test_an_enclosing_checkpoint_and_a_second_derivative_are_undisturbed():
    compiled = minidynamo.compile(lambda x: x.sin().exp(), backend="numpy", check=True)
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    torch.utils.checkpoint.checkpoint(compiled, x, use_reentrant=False).sum().backward()
    assert_same(x.grad, (x.cos() * x.sin().exp()).detach())
    assert torch.autograd.gradgradcheck(compiled, x)


def test_an_error_of_eager_passes_through():
    inputs = torch.randn(3), torch.tensor([7])
    check(lambda x, i: x[i] * 2, *inputs, backend="numpy", check=True, raises=True)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_training_is_undisturbed(dynamic):
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(), nn.GELU()
    )
    twin, x = copy.deepcopy(model), torch.randn(16, 8)
    for each in (minidynamo.compile(model, backend="numpy", check=True, dynamic=dynamic), twin):
        torch.manual_seed(0)
        for _ in range(2):
            each(x).square().mean().backward()
    assert_same(dict(model.state_dict()), dict(twin.state_dict()))
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


ILL_CONDITIONED = {
    "cancellation": lambda x: ((x + 1000).square().mean(-1) - (x + 1000).mean(-1).square()).sqrt(),
    "zero": lambda x: x.softmax(-1).sum(-1) - 1,
    "threshold": lambda x: (x.softmax(-1).sum(-1) >= 1).long(),
    "floor": lambda x: (x.tanh() * 1e7).floor() % 2,
    "amplified": lambda x: (x.sigmoid() * 1e6).sin(),
    "tail": lambda x: F.gelu(x * 4),
    "long sum": lambda x: (x.sum(), x.sum(0), x.var()),
    "order": lambda x: x.softmax(-1).sum(-1).argmax(),
    "uninitialised": lambda x: (torch.empty_like(x), x + 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_rounding_raises_no_alarm(name, dtype):
    torch.manual_seed(0)
    x = torch.randn(100, 130, dtype=dtype, requires_grad=True)
    assert minidynamo.explain(ILL_CONDITIONED[name], backend="numpy", check=True)(x).kernels


def test_uninitialised_memory_may_hold_nan():
    def zeros(graph, inputs):
        return lambda x: (torch.zeros_like(x),)

    compiled = minidynamo.compile(lambda x: torch.empty_like(x), backend=zeros, check=True)
    torch.use_deterministic_algorithms(True)  # Then eager fills it with NaN.
    try:
        assert torch.empty(3).isnan().all() and compiled(torch.ones(3)).tolist() == [0, 0, 0]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "c"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformer_raises_no_alarm(backend, autocast):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    with torch.autocast("cpu", enabled=autocast):
        explained = minidynamo.explain(layer, backend=backend, check=True)(torch.randn(4, 16, 32))
    explained.result.square().sum().backward()
    assert explained.kernels and layer.linear1.weight.grad.any()


def with_arrays(a, b):
    c = np.sin(a) * 2 + b
    b += 1
    shares = np.exp(c) / np.exp(c).sum(axis=1, keepdims=True)
    return shares.sum(axis=1) >= 1, np.empty_like(a), torch.from_numpy(c).cos()


def arrays():
    a, b = np.random.default_rng(0).normal(size=(2, 50, 60)).astype(np.float32)
    return a, b[::-1]


def to_cos(module):
    for node in module.graph.find_nodes(op="call_function", target=np.sin):
        node.target = np.cos


def test_numpy_graphs_raise_no_alarm_and_are_written_once():
    a, b = arrays()
    options = {"backend": "numpy", "check": True, "passes": {"torch": harmless}}
    explanation = minidynamo.explain(with_arrays, **options)(a, b)
    assert any("sin" in kernel.nodes for kernel in explanation.kernels)
    written_once = arrays()[1]
    written_once += 1
    assert_same(b, written_once)


@pytest.mark.parametrize("level, wrong", [("torch", to_cos), ("loops", wrong_loops)])
def test_a_wrong_pass_on_a_numpy_graph_is_named(level, wrong):
    error = failure(with_arrays, *arrays(), passes={level: wrong})
    assert (error.culprit_pass, error.node) == (wrong.__name__, "sin")
    assert error.location.source == "c = np.sin(a) * 2 + b"


@pytest.mark.parametrize("has_history", [False, True])
def test_copies_of_the_inputs_overlap_as_the_inputs_do(has_history):
    def write_then_read(first, second):
        first += 1
        return second * 2

    def read_first(module):
        write, read = (node for node in module.graph.nodes if node.op == "call_function")
        write.prepend(read)

    def overlapping():
        memory = torch.arange(20.0, requires_grad=has_history) * 1
        return memory[5:13:2], memory[7:]

    compiled = minidynamo.compile(write_then_read, backend="numpy", check=True, fullgraph=True)
    assert_same(compiled(*overlapping()), write_then_read(*overlapping()))
    error = failure(write_then_read, *overlapping(), backend="eager", passes={"torch": read_first})
    assert error.culprit_pass == "read_first"
