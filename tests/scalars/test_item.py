"""`.item()` stays in the graph while its number is only computed with, stored or returned."""

import math

import numpy as np
import pytest
import torch
from harness import Graphs, assert_same, check, collect, name_of, of_kind

import minidynamo
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphNotLowered
from minidynamo.events.tracing import GraphBreak

IN_ONE_GRAPH, BREAKING, FAILING = [], [], []
in_one_graph, breaking, failing = collect(IN_ONE_GRAPH), collect(BREAKING), collect(FAILING)


@in_one_graph
def normalized(x):
    peak = x.abs().max().item()
    return x / (peak + 1e-6), peak


@in_one_graph
def only_returned(x):
    return x.sum().item(), (x > 0).sum().item(), (x > 0).any().item()


@in_one_graph
def in_double_precision(x):
    step = x.new_ones(()).item()
    return 1 - 0.999**step, x * (1 - 0.999999999**step) * 1e9


@in_one_graph
def beyond_64_bits(x):
    count = (x > -9).sum().item()
    return count**40 + 1, -count // 5, count % 7, count << 70


@in_one_graph
def promotes_like_a_scalar(x):
    whole, fraction = (x > 0).sum().item(), x.double().max().item()
    small = x.to(torch.int16)
    return small * whole, small * fraction, x.half() + fraction, whole - small, 2 / fraction / x


@in_one_graph
def functions_of_numbers(x):
    a, b = x.max().item(), x.min().item()
    whole = round(a), int(b), math.floor(a), math.ceil(b)
    return whole, abs(b), math.sqrt(a), math.isnan(a), round(a, 2), max(a, b), min(a, 0.5), a > b


@in_one_graph
def an_int_or_a_float(x):
    large, small = max(1, x.max().item() + 9), max(1, x.min().item())
    return large, small, 1 / small, x / small, small * x, x.mul(small), small + 1


@in_one_graph
def conversions_of_tensors(x):
    return float(x.max()), int(x.max() * 9), float((x > 0).sum())


@in_one_graph
def a_total_norm(x):
    return sum(row.abs().max().item() ** 2 for row in x) ** 0.5


@in_one_graph
def as_options(x):
    a = x.max().item()
    made = torch.tensor(a), torch.full((2,), a), x.clamp(max=a / 2)
    return made, torch.add(x, x, alpha=a), x.masked_fill(x > 0, -a), x.add(x, alpha=x.min())


@in_one_graph
def between_writes(x):
    with torch.no_grad():
        x.mul_(2)
        first = x.max().item()
        x.add_(1 / first)
        x[0] = x.min().item()
        return first, x * x[0, 0].item()


@in_one_graph
def asked_for_its_type(x):
    a = x.max().item()
    return isinstance(a, float), type(a) is int, a is None


@pytest.mark.parametrize("backend", ["eager", "aten", "numpy", "c"])
@pytest.mark.parametrize("function", IN_ONE_GRAPH, ids=name_of)
def test_one_graph(function, backend):
    record = check(function, torch.randn(3, 8), backend=backend)
    assert not of_kind(record, GraphNotLowered)
    for _ in range(3):
        check(function, torch.randn(3, 8), backend=backend, graphs=0)


@pytest.mark.parametrize("function", [normalized, between_writes], ids=name_of)
@pytest.mark.parametrize("options", [{"dynamic": True}, {"check": True}], ids=str)
def test_with_options(function, options):
    record = check(function, torch.randn(3, 8), backend="numpy", **options)
    assert of_kind(record, KernelGenerated)


@breaking
def a_branch(x):
    return x + 1 if x.sum().item() > 0 else x - 1


@breaking
def a_size(x):
    return x.new_zeros((x > 0).sum().item())


@breaking
def an_index(x):
    return x[x.sum(1).argmax().item()]


@breaking
def a_slice(x):
    return x[:, : (x[0] > 0).sum().item()]


@breaking
def a_range(x):
    return torch.arange((x > 0).sum().item())


@breaking
def a_count_of_turns(x):
    return [*range((x > 0).sum().item())]


@breaking
def a_key(x):
    return {x.argmax().item(): 1}


@breaking
def a_text(x):
    return f"{x.max().item():.2f}"


@breaking
def a_method(x):
    return x.max().item().is_integer()


@breaking
def a_class_that_depends_on_data(x):
    return isinstance(max(1, x.max().item()), int)


@breaking
def a_list_of_data(x):
    return torch.tensor([x.max().item(), 1.0])


@breaking
def an_operand_of_numpy(x):
    return np.ones(3) * x.max().item()


@breaking
def a_complex_number(x):
    return (x.sum() * 1j).item()


@pytest.mark.parametrize("function", BREAKING, ids=name_of)
def test_what_needs_the_value_breaks(function):
    check(function, torch.randn(3, 8), backend="numpy", graphs=None, breaks=None)
    compiled = minidynamo.compile(function, backend="numpy")
    for x in torch.randn(4, 3, 8):
        assert_same(compiled(x), function(x))


@failing
def divides(x, log):
    x.add_(1)
    log.append("before")
    x.mul_(1 / (x.max().item() - 1))
    log.append("after")


@failing
def divides_in_a_handler(x, log):
    with torch.no_grad():
        x.add_(1)
        try:
            return x * (1 / (x.max().item() - 1))
        except ZeroDivisionError:
            log.append("caught")


@failing
def fails_unused(x, log):
    math.log(x.max().item())
    return x + 1


@failing
def turns_complex(x, log):
    return (x.max().item() - 1) ** 0.5


@failing
def overflows_a_dtype(x, log):
    return x.add_(1).add(x, alpha=1e300 ** (2 - x.max().item()))


@failing
def after_a_write_to_a_part(x, log):
    with torch.no_grad():
        x[0] += 1
        return 1 / x[1].max().item()


@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize("function", FAILING, ids=name_of)
def test_python_raises_what_it_raises_in_eager(function, backend):
    check(function, torch.ones(3, 8), [], backend=backend)
    check(function, torch.zeros(3, 8), [], backend=backend, graphs=0, raises=True)


def test_a_failure_with_inputs_that_share_memory():
    @torch.no_grad()
    def both(x, y):
        x.add_(1)
        try:
            return 1 / (y.max().item() - 1)
        except ZeroDivisionError:
            return None

    compiled, memory = minidynamo.compile(both), torch.zeros(4)
    assert compiled(torch.zeros(4), torch.zeros(4)) == -1
    assert compiled(memory, memory[:]) is None and memory.tolist() == [1] * 4


@pytest.mark.needs("autograd")
@pytest.mark.parametrize("backend", ["numpy", "c"])
def test_it_has_no_gradient(backend):
    def scaled(x):
        peak = (x * torch.rand_like(x)).abs().max().item()
        return (x / (2 * peak)).tanh().sum() * peak, peak

    def gradients(function):
        torch.manual_seed(0)
        x = torch.randn(3, 8, requires_grad=True)
        loss, peak = function(x)
        (first,) = torch.autograd.grad(loss, x, retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        return peak, first, torch.autograd.grad(again.square().sum(), x)

    with minidynamo.events.recording() as record:
        got = gradients(minidynamo.compile(scaled, backend=backend, fullgraph=True))
    torch.testing.assert_close(got, gradients(scaled))
    assert of_kind(record, KernelGenerated) and not of_kind(record, GraphNotLowered)


@pytest.mark.needs("autograd")
def test_an_option_that_a_derivative_looks_at_breaks():
    def power(x):
        return (x.abs() + 1) ** x.max().item() * 2

    x = torch.randn(8, requires_grad=True)
    record = check(power, x, backend="numpy", graphs=2, breaks=1)
    assert not of_kind(record, GraphNotLowered)


def test_it_is_stored():
    class Meter:
        total = 0.5

    def note(x, meter, history):
        x.mul_(2)
        value = x.max().item()
        meter.total += value
        history.append(value)

    ours = torch.ones(2), Meter(), []
    ours[1].total, compiled = 0.0, minidynamo.compile(note, fullgraph=True)
    for _ in range(5):
        compiled(*ours)
    assert (ours[1].total, ours[2]) == (62, [2, 4, 8, 16, 32])
    assert minidynamo.stats().graphs == 2  # The total is a constant at first.


def test_a_foreign_backend_gets_it_only_under_fullgraph():
    def has_item(graphs):
        return any(node.target == "item" for each in graphs for node in each.graph.nodes)

    backend, x = Graphs(), torch.randn(4)
    record = check(normalized, x, backend=backend, graphs=2, breaks=1)
    assert "item()" in of_kind(record, GraphBreak)[0].reason and not has_item(backend)
    check(normalized, x, backend=backend, fullgraph=True)
    assert has_item(backend)


def test_a_pass_may_edit_the_graph():
    def swap(graph):
        for node in graph.graph.nodes:
            if node.target == "abs":
                node.target = "neg"

    x = torch.randn(4)
    compiled = minidynamo.compile(normalized, passes={"torch": [swap]}, fullgraph=True)
    assert compiled(x)[1] == (-x).max().item()


def test_beside_arrays():
    def mixed(x, a):
        b = np.tanh(a) + 1
        peak = x.max().item()
        return x / peak, np.exp(b), peak + 1, x * (peak - 1)

    check(mixed, torch.rand(4) + 1, np.ones(3), backend="auto", graphs=None)


def test_the_views_show_it():
    story = minidynamo.explain(normalized, backend="numpy")(torch.randn(64, 64))
    wrapper = story.text("kernels")
    assert "u0 = Tensor.item(" in wrapper and "u1 = u0 + 1e-06" in wrapper
    assert "item" in story.diagram("graph").source and "item" in story.diagram("aten").source
