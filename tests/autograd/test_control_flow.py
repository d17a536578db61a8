"""`torch.cond` and `torch.while_loop`.

In eager these run the real torch.compile, which takes seconds. So the quick tests compare with
plain Python, and the slow ones with torch, where that differs from it.
"""

import collections
import gc

import pytest
import torch
from autograd.subgraph_checks import check_breaks, check_compiled, compare, differentiated, leaf
from harness import collect, name_of, of_kind
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphNotLowered
from minidynamo.events.tracing import GraphCaptured

FUNCTIONS = []
function = collect(FUNCTIONS)


def cond(pred, if_true, if_false, operands=()):
    if minidynamo.is_compiling():
        return torch.cond(pred, if_true, if_false, operands)
    return (if_true if pred else if_false)(*operands)


def while_loop(test, body, carried):
    if minidynamo.is_compiling():
        return torch.while_loop(test, body, carried)
    while test(*carried):
        carried = body(*carried)
    return carried


@function
def both_branches(x):
    y = cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1
    return cond(x.sum() < 0, lambda y: y * y.size(0), lambda y: y * x, [y]).tanh()


@function
def nested_containers(x):
    def branch(gain):
        return lambda given: {"out": [given["x"][1:] * gain, x.argmax(1)], "count": 2}

    result = cond(x[0, :1], branch(2), branch(3), ({"x": x.sin()},))
    return result["out"][0] * result["out"][1][0] * result["count"]


@function
def a_constant_predicate(x):
    return cond(x.size(0) > 2, torch.sin, torch.cos, (x,))


@function
def a_loop(x):
    def body(count, y):
        return count + 1, cond(count % 2 == 0, lambda: y.sin() * x, lambda: y * 2)

    count, y = while_loop(lambda count, y: count < 3, body, (torch.tensor(0), x * 2))
    return y * count


Pair = collections.namedtuple("Pair", "count y")


@function
def named_tuples(x):
    pair = cond(x.sum() > 0, lambda: Pair(x.argmin(), x.sin()), lambda: Pair(x.argmin(), x.cos()))
    (last,) = while_loop(lambda p: p.count < 2, lambda p: (Pair(p.count + 1, p.y * x),), (pair,))
    return last.y


@function
def under_autocast(x):
    with torch.autocast("cpu"):
        return cond(x.sum() > 0, lambda x: x @ x.t(), lambda x: x @ -x.t(), (x,))


@function
def without_grad_mode(x):
    with torch.no_grad():
        (y,) = while_loop(lambda y: y.sum() < 50, lambda y: (y + x.abs(),), (x.abs(),))
    return x * y


@function
def in_a_checkpoint(x):
    return checkpoint(both_branches, x, use_reentrant=False).sin()


@pytest.mark.parametrize("backend", ["eager", "aten"])
@pytest.mark.parametrize("model", FUNCTIONS, ids=name_of)
def test_one_graph_with_gradients(model, backend):
    check_compiled(differentiated(model), backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"backend": "numpy", "check": True}, {"backend": "c"}], ids=str
)
@pytest.mark.parametrize("model", FUNCTIONS, ids=name_of)
def test_with_kernels_and_symbolic_sizes(model, options):
    program = differentiated(model, [(3, 4), (5, 6)])
    record = compare(program, fullgraph=True, dynamic=True, **options)
    assert len(of_kind(record, GraphCaptured)) == 1 and not of_kind(record, GraphNotLowered)


def test_the_branches_and_the_rest_are_fused_for_any_number():
    def model(x, gain):
        y = cond(x.sum() > 0, lambda y: y.sin() * gain, lambda y: y.cos() - 1, ((x + 1).exp(),))
        return y.tanh() / 2

    def program(compile):
        compiled = compile(model)
        results = [compiled(torch.ones(4) * gain, gain) for gain in (1.0, -2.0, 3.0)]
        gc.collect()
        return results, compiled(torch.ones(4), 4.5)

    record = compare(program, backend="numpy", fullgraph=True)
    kernels = {frozenset(each.nodes) for each in of_kind(record, KernelGenerated)}
    assert {frozenset(x.split()) for x in ("sin mul", "cos sub", "tanh div")} <= kernels
    assert len(of_kind(record, GraphCaptured)) == 2


def test_a_loop_without_a_turn_gives_copies():
    x = torch.ones(3)
    loop = minidynamo.compile(torch.while_loop, fullgraph=True)
    (y,) = loop(lambda y: y.sum() < 0, lambda y: (y * 2,), (x,))
    assert torch.equal(x, y) and y.data_ptr() != x.data_ptr()


def branches(x, weight):
    return torch.cond(x.sum() > 0, lambda: (x * 2, x.detach() + 1), lambda: (x * weight, x + 1))


def loop_from(turns, start):
    def test(count, y):
        return count < turns

    return lambda x, weight: torch.while_loop(
        test, lambda count, y: (count + 1, y * weight), (torch.tensor(0), start(x))
    )[1:]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize(
    "model",
    [branches, loop_from(3, torch.sin), loop_from(0, torch.sin), loop_from(3, torch.ones_like)],
    ids=["zeros for the other branch", "three turns", "no turn", "start without a gradient"],
)
def test_the_gradients_are_torchs_own(model, backend):
    def program(compile):
        x, weight = leaf(3), leaf(3)
        results = compile(model)(x, weight)
        results[0].sum().backward()
        return results, x.grad, weight.grad

    check_compiled(program, backend)


def branching(branch):
    return lambda x: torch.cond(x.sum() > 0, branch, torch.cos, (x * 2,))


@pytest.mark.parametrize("backend", ["eager", "aten"])
def test_a_second_derivative_of_a_loop_is_refused(backend):
    x = leaf(3, 4)
    y = minidynamo.compile(a_loop, backend=backend, fullgraph=True)(x)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(a_loop(x).sum(), x)[0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


@pytest.mark.slow
def test_branches_of_two_shapes_break_the_graph():
    def program(compile):
        return compile(branching(lambda x: x[:1] * 2))(torch.ones(3, 2))

    check_breaks(program, "CONTROL_FLOW", "torch.cond()", "differ in the shapes")


def test_a_predicate_from_item_is_named():
    def model(x):
        return torch.cond(x.sum().item() > 0, torch.sin, torch.cos, (x,))

    with pytest.raises(minidynamo.GraphBreakError, match="a bool from item"):
        minidynamo.compile(model, fullgraph=True)(torch.ones(2))


@pytest.mark.parametrize(
    "branch, why", [(lambda x: x, "share memory"), (lambda x: x.add_(1) * 2, "writes to a tensor")]
)
def test_what_torch_forbids_is_left_to_it(branch, why):
    with pytest.raises(minidynamo.MinidynamoError, match=why):
        minidynamo.compile(branching(branch), fullgraph=True)(torch.ones(3))
