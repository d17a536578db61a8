"""What is compiled grows no faster than the program."""

import operator

import pytest
import torch

import minidynamo
from minidynamo.tensors import ShapeEnv, expression_of, expressions
from minidynamo.tracer import tensor_ops


def test_two_products_still_fuse_with_what_follows_a_third(checker):
    def program(x):
        return (x @ x + x.t() @ x) * (x @ x.t())

    checker("numpy")(program, torch.randn(8, 8), kernels=1, unfused=["mm"])


@pytest.fixture
def expressions_made(monkeypatch):
    made, initialise = [], expressions.Expr.__init__

    def counting(self, *args):
        made.append(1)
        initialise(self, *args)

    monkeypatch.setattr(expressions.Expr, "__init__", counting)
    return made


def scramble(turns, n):
    for _ in range(turns):
        n = (n * 7 + n // 5) % 101
    return n


def halve_or_triple(turns, n):
    for _ in range(turns):
        n = n // 2 if n % 2 == 0 else 3 * n + 1
    return n


@pytest.mark.parametrize("program", [scramble, halve_or_triple])
def test_each_bound_is_worked_out_once(program, monkeypatch):
    calls, least = [], expressions._least

    def counting(terms):
        calls.append(1)
        assert len(calls) < 40 * 40
        return least(terms)

    monkeypatch.setattr(expressions, "_least", counting)
    n = ShapeEnv().new_symbol("n", 27, is_size=False)
    assert program(40, n) == program(40, 27)
    assert calls


def test_a_part_that_an_expression_repeats_is_one_node():
    def program(x, n):
        return x * scramble(7, n)

    graphs = []
    compiled = minidynamo.compile(
        program, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for n in (5, 6):
        torch.testing.assert_close(compiled(torch.ones(2), n), program(torch.ones(2), n))
    (graph,) = graphs
    assert len(graph.graph.find_nodes(op="call_function", target=operator.mod)) == 7


def test_products_of_sums_are_not_multiplied_out_without_end(expressions_made):
    env = ShapeEnv()
    sizes = [env.new_symbol(f"s{place}", 2, is_size=True) for place in range(24)]
    product = 1
    for size in sizes:
        product = product * (size + 1)
    assert product > 0
    assert expression_of(product).hint == 3**24
    assert len(expressions_made) < 10_000


def test_a_sum_of_many_sizes_takes_work_in_proportion(expressions_made):
    def work(count):
        env, before = ShapeEnv(), len(expressions_made)
        sum(env.new_symbol(f"s{place}", 2 + place, is_size=True) for place in range(count))
        return len(expressions_made) - before

    assert work(240) < 5 * work(60)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_long_chain_of_views_is_cut(fullgraph, monkeypatch):
    def program(x):
        total = 0
        for _ in range(30):
            x = x[1:].t().t()
            total = total + x[0]
        return total, x

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph.forward

    monkeypatch.setattr(tensor_ops, "LONGEST_CHAIN_OF_VIEWS", 12)
    x, sizes = torch.randn(40, 3), []
    total, rest = minidynamo.compile(program, backend=backend, fullgraph=fullgraph)(x)
    torch.testing.assert_close((total, rest), program(x))
    assert rest._base is x
    assert len(sizes) == 1 if fullgraph else 0 < sum(sizes) < 80
