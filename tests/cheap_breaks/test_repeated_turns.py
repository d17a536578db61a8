"""Which loops are unrolled, and which are compiled one turn at a time."""

import pytest
import torch
from harness import Graphs, assert_same, check, collect, name_of

import minidynamo

pytestmark = pytest.mark.needs("polyfills")

X = torch.rand(3)
LOOPS = []


@pytest.fixture(autouse=True)
def small_budget():
    with minidynamo.config.patch(max_unrolled_ops=200):
        yield


def large(x, weight):
    for _ in range(12):
        x = (x * weight).sin()
    return x


@collect(LOOPS)
def counted(x, weight, count):
    for index in range(count):
        x = large(x, weight) + index
    return x


@collect(LOOPS)
@torch.no_grad()
def in_a_callee(x, weight, count):
    return counted(x + 1, weight, count=count) * 2


@collect(LOOPS)
def until_long_enough(x, weight, count):
    made = x[:2]
    while len(made) < count:
        made = torch.cat([made, large(made.sum(), weight)[:1]])
    return made


@collect(LOOPS)
def over_a_size(x, weight, count):
    rows, total = x.expand(count, 3), 0
    for index, _ in enumerate(reversed(range(rows.size(0)))):
        total = total + large(rows[index], weight)
    return total


def run(function, counts, **options):
    graphs = Graphs()
    compiled = minidynamo.compile(function, backend=graphs, **options)
    for count in counts:
        assert_same(compiled(X, X + 1, count), function(X, X + 1, count))
    return [len(graph.graph.nodes) for graph in graphs]


@pytest.mark.parametrize("function", LOOPS, ids=name_of)
def test_a_long_loop_is_compiled_once_for_all_lengths(function):
    assert 24 < max(run(function, (20, 21, 22))) < 48
    before = minidynamo.stats().frames
    minidynamo.reset()
    run(function, (20, 21, 22, 23, 40, 5, 6, 7, 8, 9, 10))
    assert minidynamo.stats().frames == before


@pytest.mark.parametrize("function", [counted, in_a_callee], ids=name_of)
def test_a_short_loop_is_unrolled_until_its_length_changes(function):
    first, *later = run(function, (5, 6, 7, 4, 3))
    assert first > 5 * 24 and max(later) < 48


def test_a_short_loop_is_not_unrolled_for_each_start_of_a_growing_context():
    def generate(x):
        for _ in range(5):
            x = torch.cat([x, large(x if len(x) <= 12 else x[-12:], 2)[-1:]])
        return x

    compiled = minidynamo.compile(generate, backend=(graphs := Graphs()))
    for size in range(2, 14):
        assert_same(compiled(torch.ones(size)), generate(torch.ones(size)))
    assert len(graphs) <= 5


def test_a_small_body_is_unrolled_but_never_up_to_the_recompile_limit():
    def recur(x, state):
        for step in range(x.size(0)):
            state = (x[step] + state).tanh()
        return state

    check(recur, torch.rand(100, 2), torch.rand(2))
    compiled = minidynamo.compile(recur, backend="eager")
    for length in range(4, 20):
        x = torch.rand(length, 2)
        assert_same(compiled(x, x[0].clone()), recur(x, x[0]))
    assert minidynamo.stats().fallbacks == 0


def test_fullgraph_unrolls_even_a_loop_that_is_known_to_be_long():
    run(counted, [10])
    (size,) = run(counted, [10], fullgraph=True)
    assert size > 240


def test_loops_over_layers_and_parameters_stay_in_one_graph():
    def twice(x, weights):
        for _ in range(2):  # The second time, no weight is new.
            for weight in weights:
                x = large(x, weight)
        for index in range(len(weights)):
            weights[index].sub_(large(weights[index], x))
        return x

    check(twice, X, [torch.rand(3) for _ in range(10)])


@pytest.mark.needs("autograd")
def test_gradients_flow_through_the_turns():
    ours, theirs = (torch.full((3,), 1.5, requires_grad=True) for _ in range(2))
    minidynamo.compile(counted, backend="aten")(X, ours, 10).sum().backward()
    counted(X, theirs, 10).sum().backward()
    assert_same(ours.grad, theirs.grad)
    assert minidynamo.stats().graph_breaks == 1


def test_a_short_loop_within_a_long_one_is_still_unrolled():
    def nested(x, weight, count):
        for _ in range(count):
            for _ in range(3):
                x = large(x, weight)
        return x

    assert 3 * 24 < max(run(nested, [20])) < 4 * 24
