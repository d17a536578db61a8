"""A branch on data that only raises is checked by the graph, and ends no graph.

The asserts here must be Python's own: PYTEST_DONT_REWRITE
"""

import pytest
import torch
from fuzz.fixed import Countdown
from harness import Graphs, check, collect, name_of
from torch import distributions

import minidynamo

CHECKS = []
checks = collect(CHECKS)


@checks
def an_assertion(x, log):
    y = x + 1
    log.append("before")
    assert (y >= 0).all(), f"the least is {y.min()}"
    log.append("after")
    return y.sqrt()


@checks
def a_search_for_nan(x, log):
    y = x.log()
    if y.isnan().any() or y.isinf().any():
        names = [str(each) for each in y.isnan().nonzero().tolist()]
        raise FloatingPointError(names if names else "infinite")
    return y * 2


@checks
def on_a_number(x, log):
    if not 0 < x.min().item() < 5:
        raise ValueError("out of range")
    return x * 2


@checks
def between_writes(x, log):
    x.mul_(2)
    assert x.min() > 0
    x.add_(1)


@checks
@torch.no_grad()
def between_writes_that_can_wait(x, log):
    x.mul_(2)
    assert x.min() > 0
    x.add_(1)


@checks
def after_random_numbers(x, log):
    noise = torch.rand_like(x)
    try:
        assert x.min() > 0
    except AssertionError:
        return noise, torch.rand(2)
    return noise + x


@checks
def before_indexing(x, log):
    index = (x * 1.5).long()
    assert (index >= 0).all(), "negative"
    return x[0][index]


@checks
def comparisons(x, log):
    assert torch.allclose(x.abs(), x, atol=1e-3), "not close"
    assert not x.equal(x + 1)
    return x * 2, torch.equal(x, x.abs())


@checks
def validated_arguments(x, log):
    return distributions.Normal(x, x).log_prob(x * 2)


@pytest.mark.parametrize("backend", ["eager", "numpy", "c"])
@pytest.mark.parametrize("function", CHECKS, ids=name_of)
def test_the_error_and_all_before_it_are_eagers(function, backend):
    good = torch.full((3, 4), 0.5)
    check(function, good, [], backend=backend, fullgraph=True, calls=1)
    for x in (good - 9, good):
        check(function, x, [], backend=backend, fullgraph=True, graphs=0, raises=True, calls=1)


def test_the_first_call_may_fail():
    check(an_assertion, torch.full((3,), -5.0), [], backend="numpy", raises=True)


def test_with_gradients():
    def root(x):
        assert (x > 0).all()
        return x.sqrt().sum()

    compiled, x = minidynamo.compile(root, fullgraph=True), torch.full((3,), 4.0).requires_grad_()
    compiled(x).backward()
    assert x.grad.tolist() == [0.25] * 3
    with pytest.raises(AssertionError):
        compiled(-x.detach().requires_grad_())


def test_a_check_that_only_we_fail_is_no_fault():
    def spoil(graph):
        for node in graph.graph.nodes:
            if node.target is torch.ops.aten.ge.Scalar:
                node.target = torch.ops.aten.lt.Scalar

    check(an_assertion, torch.ones(3), [], backend="numpy", passes={"aten": [spoil]})


def test_a_check_is_not_dead_code():
    def eliminate(graph):
        graph.graph.eliminate_dead_code()

    passes = {"torch": [eliminate]}
    check(an_assertion, torch.full((3,), -5.0), [], backend="aten", passes=passes, raises=True)


def test_a_branch_that_does_more_than_raise_breaks():
    def sometimes(x, strict):
        if (x < 0).any():
            if strict:
                raise ValueError
            x = x.abs()
        return x.sqrt()

    check(sometimes, -torch.ones(3), False, graphs=2, breaks=1)


def test_the_end_of_an_iterator_is_no_check():
    def total(x):
        return x * sum(Countdown(int(x.sum().item())))

    story = minidynamo.explain(total)(torch.ones(3))
    assert story.result.tolist() == [3] * 3
    assert story.break_reasons and not any("max_" in str(each) for each in story.break_reasons)


def test_a_tensor_of_several_elements_raises_as_in_eager():
    def ambiguous(x):
        assert x > 0

    check(ambiguous, torch.ones(3), breaks=1, raises=True)


def test_a_foreign_backend_gets_a_break():
    check(an_assertion, torch.ones(3), [], backend=Graphs(), graphs=2, breaks=1)
