"""Sizes and numbers that change become symbols."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, name_of, observe, of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.tracing import SizeFixed


def normalise(x):
    centred = x - x.mean(-1, keepdim=True)
    return (centred / math.sqrt(x.size(0)))[1:].reshape(-1).softmax(0)


@pytest.mark.parametrize("dynamic, graphs", [(True, 1), (None, 2)])
@pytest.mark.parametrize("backend", ["eager", "numpy", "c"])
@pytest.mark.needs("polyfills")
def test_forty_lengths(dynamic, graphs, backend):
    compiled = minidynamo.compile(normalise, dynamic=dynamic, backend=backend)
    for length in range(3, 43):
        x = torch.randn(length, 4)
        assert_same(compiled(x), normalise(x))
    assert minidynamo.stats().graphs == graphs


def test_dynamic_false_compiles_for_each_size_and_number():
    compiled = minidynamo.compile(lambda x, n: x * n, dynamic=False)
    for length, n in ((2, 1), (3, 1), (4, 1), (4, 2), (4, 3)):
        assert compiled(torch.ones(length), n).sum() == length * n
    assert minidynamo.stats().graphs == 5


def test_mark_dynamic_chooses_one_dimension():
    compiled, x = minidynamo.compile(lambda x: x * 2), torch.ones(3, 4)
    minidynamo.mark_dynamic(x, -2)
    counts = []
    for each in (x, torch.ones(9, 4), torch.ones(9, 5)):
        assert_same(compiled(each), each * 2)
        counts.append(minidynamo.stats().graphs)
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("backend", ["eager", "numpy", "c"])
@pytest.mark.needs("polyfills")
def test_a_step_counter_and_a_learning_rate_become_inputs(backend):
    def update(weight, gradient, step, rate):
        weight.sub_(gradient * (rate / (1 - 0.9**step)), alpha=math.sqrt(step))
        return step + 1

    compiled = minidynamo.compile(update, backend=backend, fullgraph=True)
    ours, theirs, gradient = torch.ones(5), torch.ones(5), torch.randn(5)
    for step in range(1, 30):
        assert compiled(ours, gradient, step, 0.1 / step) == update(
            theirs, gradient, step, 0.1 / step
        )
    assert_same(ours, theirs)
    assert minidynamo.stats().graphs == 2


@pytest.mark.needs("polyfills")
def test_an_unused_result_can_still_raise():
    def function(x, n):
        try:
            math.log(n)
        except ValueError:
            return x - 1
        return x + 1

    compiled = minidynamo.compile(function, fullgraph=True)
    assert [compiled(torch.ones(()), n).item() for n in (2.0, 3.0, 5.0, 0.0)] == [2, 2, 2, 0]


@pytest.mark.parametrize("kind", [int, np.int64])
def test_a_number_that_must_be_constant_breaks_before_the_limit(kind):
    def function(x, step):
        return x * 2, f"step {step}"

    compiled = minidynamo.compile(function)
    for step in range(30):
        assert compiled(torch.ones(1), kind(step))[1] == f"step {step}"
    assert minidynamo.stats().graph_breaks and not minidynamo.stats().fallbacks


@pytest.mark.needs("views")
def test_a_branch_on_a_size_is_a_readable_guard():
    def function(x):
        return x + 1 if x.size(0) % 2 == 0 else x - 1

    guards = minidynamo.explain(function, dynamic=True)(torch.ones(4)).guards
    assert "x.size(0) % 2 == 0" in [guard.expression for guard in guards]
    compiled = minidynamo.compile(function, dynamic=True)
    for length in range(2, 12):
        assert_same(compiled(torch.ones(length)), function(torch.ones(length)))
    assert minidynamo.stats().graphs == 3  # One is explain's.


@pytest.mark.needs("nn")
def test_a_size_that_is_fixed_is_blamed_on_its_op_and_line():
    def function(x):
        y = x + 1
        return torch.stack(y.unbind(0))

    with events.recording() as record:
        minidynamo.compile(function, dynamic=True)(torch.ones(3, 4))
    (fixed,) = of_kind(record, SizeFixed)
    assert (fixed.condition, fixed.operation) == ("x.size(0) == 3", "unbind")
    assert fixed.location.source == "return torch.stack(y.unbind(0))"


@pytest.mark.needs("nn")
def test_an_op_that_refuses_the_symbolic_sizes_of_its_tensors_is_captured():
    def function(x, y):  # In torch 2.10, C++ that takes plain ints expands the weight.
        return F.binary_cross_entropy(x.sigmoid(), y, weight=y, reduction="none") * 2

    compiled = minidynamo.compile(function, dynamic=True, fullgraph=True)
    for length in (3, 4):
        x, y = torch.rand(2, length, 7)
        assert_same(compiled(x, y), function(x, y))
    assert minidynamo.stats().graphs >= 1


def broadcasting(a, b):
    return a * b + a.size(0), (a + b).squeeze().shape


def slicing(a, b):
    half = a.size(0) // 2
    return a[half:, :3].sum(0), b[:-2], a[-1], a[::2].t().contiguous().view(-1)


def joining(a, b):
    both = torch.cat([a.flatten(), b.flatten()])
    return (
        F.pad(both, (0, -len(both) % 4)).view(-1, 4) * torch.arange(4),
        max(a.shape),
        a.shape == b.shape,
    )


def products(a, b):
    scores = a @ b.t() / a.size(1) ** 0.5
    return (scores + torch.ones(a.size(0), b.size(0)).tril()).softmax(-1), a.numel() > 10


@pytest.mark.filterwarnings("ignore::minidynamo.RecompileLimitWarning")
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("function", [broadcasting, slicing, joining, products], ids=name_of)
def test_random_shapes_agree_with_eager(function, dynamic):
    """Sizes are small, so that 0, 1, equal sizes and mismatches all come up."""
    chooser = random.Random(0)
    compiled = minidynamo.compile(function, dynamic=dynamic, backend="numpy")
    with minidynamo.config.patch(recompile_limit=100):
        for _ in range(40):
            shape = [chooser.randrange(7) for _ in range(2)]
            other = [chooser.choice([size, size, 1, chooser.randrange(7)]) for size in shape]
            a, b = torch.randn(shape), torch.randn(other[::-1]).t()
            assert_same(observe(compiled, a, b), observe(function, a, b), f"{shape}, {other}")
    assert minidynamo.stats().kernels and not minidynamo.stats().fallbacks


@pytest.mark.needs("nn")
@pytest.mark.parametrize("backend", ["numpy", "c"])
def test_gradients_at_many_sizes(backend):
    def loss(x, weight):
        return F.layer_norm(x * weight, (4,)).tanh().mean()

    compiled = minidynamo.compile(loss, backend=backend)
    for rows in range(2, 12):
        inputs = torch.randn(rows, 4, requires_grad=True), torch.randn(4, requires_grad=True)
        assert_same(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss)))
    assert minidynamo.stats().graphs == 2


WITH_GAPS = {
    "the end of growing rows": lambda n: torch.rand(3, n + 4)[:, -4:],
    "one row": lambda n: torch.rand(1, n + 4)[:, -4:],
    "a step": lambda n: torch.rand(4, 3 * n)[:, ::n],
    "heads of a joined projection": lambda n: (
        torch.rand(2, n, 12)[..., :4].view(2, n, 2, 2).transpose(1, 2)
    ),
}


@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize("make", WITH_GAPS.values(), ids=WITH_GAPS)
def test_strides_with_gaps_become_symbols(make, backend):
    def function(x):
        return (x * 2).relu(), x.sum(-1), x[-1], x.stride()

    compiled = minidynamo.compile(function, backend=backend)
    for n in range(3, 9):
        x = make(n)
        assert_same(compiled(x), function(x))
    assert minidynamo.stats().graphs == 2


def test_symbolic_strides_keep_their_order():
    def function(x):
        return x + 1, x.clone()

    compiled, memory = minidynamo.compile(function, backend="aten"), torch.rand(200)
    for strides in ((20, 3, 9), (21, 4, 10), (4, 21, 10), (21, 4, 50), (21, 4, 2), (4, 4, 4)):
        x = memory.as_strided((2, 2, 1), strides)
        assert_same(compiled(x), function(x))
