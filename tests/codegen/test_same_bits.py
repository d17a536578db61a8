"""A value that is compared with a function of itself has the same bits both times."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphPartitioned
from minidynamo.lowering import lower


def spaced(*shape):
    """Rows of numbers in (0, 1) that lie far enough apart for rounding not to reorder them."""
    return (torch.rand(shape).argsort(-1) + 0.5 + torch.rand(*shape[:-1], 1) / 4) / shape[-1]


@pytest.mark.needs("codegen.formulas")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_equal_numbers_get_equal_results_all_along_a_row(check, dtype):
    def function(x):
        results = x.log(), x.sin(), x.erf(), x.exp(), x.tanh(), x**1.7, x.atan2(x + 1)
        return [(y == y[:, :1]).all(1) for y in results], [y.argmax(1) for y in results]

    x = torch.rand(24, 1, dtype=dtype).expand(24, 47).contiguous()
    compiled = check.compile(function, *check.copies([x]))
    all_equal, places = compiled(*check.copies([x]))
    assert compiled.kernels and not compiled.unfused
    assert torch.stack(all_equal).all() and not torch.stack(places).any()


@pytest.mark.needs("codegen.formulas")
def test_each_pass_over_a_row_sees_the_same_bits(check):
    def function(p, banned):
        y = p.log1p().masked_fill(banned, 2.0)
        first = p.asin()[:, :50]
        return y.argmin(1), (y - y.amin(1, True)).sqrt().isnan(), first == first.amax(1, True)

    check(function, spaced(16, 301), torch.rand(16, 301) > 0.7)


POOLINGS = {
    "amax": lambda y: y.amax(1),
    "min": lambda y: (y * 3).t().min(),
    "median": lambda y: y.median(),
    "largest norm": lambda y: torch.linalg.vector_norm(y, float("inf"), 1),
    "by hand": lambda y: y * (y == y.amax(1, keepdim=True)),
    "threshold": lambda y: torch.where(y >= y.topk(3).values[:, -1:], y, 0),
    "distance": lambda y: ((y - y.amin(1, keepdim=True).detach()) * 1e8 + 1).clamp(max=2).log(),
    "cold logsumexp": lambda y: (y * 1e12).logsumexp(1) * 1e-12,
}


def gradient_of(function, x):
    x = x.clone().requires_grad_()
    function(x).sum().backward()
    return x.grad


def rounding_otherwise(graph_module):
    """A compiler whose backward graphs give `gelu` other bits, as another target may."""
    is_backward = any(node.meta.get("backward") for node in graph_module.graph.nodes)

    class Interpreter(torch.fx.Interpreter):
        def run_node(self, node):
            value = super().run_node(node)
            if is_backward and node.target is torch.ops.aten.gelu.default:
                return value.nextafter(value - 1)
            return value

    return lambda *inputs: Interpreter(graph_module).run(*inputs)


def lowered_with_other_bits(graph_module, inputs):
    return lower(graph_module, inputs, rounding_otherwise)


@pytest.mark.needs("autograd", "polyfills")
@pytest.mark.parametrize("pool", POOLINGS.values(), ids=POOLINGS)
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_the_backward_pass_compares_the_bits_of_the_forward_pass(pool, in_checkpoint):
    def block(x):
        return pool(F.gelu(x))

    def function(x):
        pooled = checkpoint(block, x, use_reentrant=False) if in_checkpoint else block(x)
        return pooled * pooled

    x = spaced(8, 9)
    compiled = minidynamo.compile(function, backend=lowered_with_other_bits, fullgraph=True)
    torch.testing.assert_close(gradient_of(compiled, x), gradient_of(function, x))


@pytest.mark.parametrize(
    "backend", [pytest.param("auto", marks=pytest.mark.needs("codegen.tiles")), "c"]
)
def test_pooling_after_an_activation_has_eagers_gradient(backend):
    def function(x):
        return F.silu(x).amin(1) + F.gelu(x).amax(1)

    x = spaced(128, 301)
    with events.recording() as record:
        gradient = gradient_of(minidynamo.compile(function, backend=backend), x)
    assert any(isinstance(each, KernelGenerated) for each in record)
    torch.testing.assert_close(gradient, gradient_of(function, x))


@pytest.mark.needs("autograd")
def test_a_value_that_never_meets_its_original_is_still_recomputed():
    def function(x, w):
        return ((F.silu(x @ w) * x) @ w).sin() + (x * 2 + 1).amax(1, keepdim=True)

    x, w = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    with events.recording() as record:
        minidynamo.compile(function, backend="numpy")(x, w)
    (chosen,) = (each for each in record if isinstance(each, GraphPartitioned))
    assert {"silu", "add"} <= set(chosen.recomputed)


@pytest.mark.needs("autograd")
def test_a_deep_model_needs_no_cut_for_each_layer(monkeypatch):
    from minidynamo.autograd import partition

    def function(x):
        for _ in range(12):
            x = F.gelu(x)
            x = x * 2 - x.amax(1, keepdim=True)
        return x

    cuts, cut = [], partition._minimum_cut
    monkeypatch.setattr(partition, "_minimum_cut", lambda *given: cuts.append(1) or cut(*given))
    compiled, x = minidynamo.compile(function, backend=lowered_with_other_bits), spaced(4, 5)
    torch.testing.assert_close(gradient_of(compiled, x), gradient_of(function, x))
    assert 1 < len(cuts) <= 3


@pytest.mark.needs("codegen.tiles")
def test_an_op_that_is_written_twice_runs_on_one_target():
    def function(x, w):
        y = F.gelu(x)  # As a result, it is not merged with the other.
        largest = y.topk(1).values
        return y, y @ w, (F.gelu(x) * 2 == largest * 2).sum(1), (x * 2 + 1).relu().sum()

    x, w = spaced(128, 301), torch.randn(301, 2)
    with events.recording() as record:
        results = minidynamo.compile(function)(x, w)
    assert any(isinstance(each, KernelGenerated) for each in record)
    torch.testing.assert_close(results, function(x, w), rtol=1e-4, atol=1e-4)
