"""Passes at the levels "forward" and "joint"."""

import pytest
import torch
import torch.nn.functional as F
from autograd.subgraph_checks import check_compiled, differentiated, leaf
from harness import assert_same
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import CheckError, ExtensionError
from minidynamo.lowering.graphs import copy_of

pytestmark = pytest.mark.needs("autograd")
aten = torch.ops.aten


def retarget(old, new):
    def swap(module):
        for node in module.graph.find_nodes(op="call_function", target=old):
            node.target = new

    return swap


sin_to_tanh = retarget(aten.sin.default, aten.tanh.default)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (gradient * 0 + 1).sin()  # No part of the forward pass.


class Cut(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            return x * WEIGHT


WEIGHT = torch.ones(2, requires_grad=True)


def test_a_function_that_needs_no_gradient_still_detaches():
    passes = {"forward": sin_to_tanh}
    compiled = minidynamo.compile(lambda x: Cut.apply(x) + 1, passes=passes, fullgraph=True)
    assert not compiled(torch.ones(2)).requires_grad


def writes(x, f):
    y = f(x) * 2
    y += 1
    y[0] = f(x[1])
    y[1:].mul_(2)
    return y.relu_()


def cut_off_gradients(x, f):
    with torch.no_grad():
        scale = f(x).abs().max()
    y = f(x) * 2
    y.detach().clamp_(-1, 1)
    y.data.add_(1)
    return y * scale + f(x).detach() * x


def callbacks(x, f):
    y = f(x)
    y.register_hook(lambda gradient: gradient.sin())
    return f(Doubled.apply(y * 3))


def subgraphs(x, f):
    y = checkpoint(lambda x: f(x).view(-1) * x.size(0), x * 2, use_reentrant=False)
    return torch.cond(x.sum() > 0, lambda y: f(y), lambda y: y * 2, (y,))


def random_and_constants(x, f):
    return F.dropout(f(x), 0.5) * torch.tensor([1.0, 2, 3, 4]) + torch.rand_like(x)


def views_and_numbers(x, f):
    y = f(x) * x.sum().item()
    return y.t(), y, x[...], f(y).max(0).values


def mixed_precision(x, f):
    with torch.autocast("cpu"):
        return f(F.scaled_dot_product_attention(x, x, x) @ x.t()).float()


def an_op_that_gives_none(x, f):
    weights = torch.ones(12, 4), None, None, None, False, 0.0, torch.eye(4), None
    return f(F.multi_head_attention_forward(x, x, x, 4, 2, *weights, need_weights=False)[0])


def noise_that_is_saved(x, f):
    return F.rrelu(f(x), training=True)


PROGRAMS = [writes, cut_off_gradients, callbacks, random_and_constants, noise_that_is_saved]
PROGRAMS += [views_and_numbers, mixed_precision, an_op_that_gives_none]
PROGRAMS += [pytest.param(subgraphs, marks=pytest.mark.slow)]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_autograd_differentiates_what_a_forward_pass_leaves(program, dynamic):
    def both_ways(compile):
        f = torch.tanh if compile(abs) is abs else torch.sin
        return differentiated(lambda x: program(x, f), ((3, 4), (5, 4)))(compile)

    passes = {"forward": sin_to_tanh, "joint": copy_of}
    check_compiled(both_ways, passes=passes, dynamic=dynamic)


@pytest.mark.parametrize(
    "overwrite", [lambda y: y.zero_(), lambda y: y.copy_(WEIGHT[0]), lambda y: y.bernoulli_(0.5)]
)
def test_what_is_overwritten_gets_a_gradient_of_zero(overwrite):
    check_compiled(differentiated(lambda x: overwrite(x * 2)), passes={"forward": copy_of})


def test_results_share_memory_after_a_pass_has_changed_their_layout():
    def by_columns(module):
        for node in module.graph.find_nodes(op="call_function", target=aten.sin.default):
            with module.graph.inserting_before(node):
                copy = module.graph.call_function(lambda x: x.t().contiguous().t(), node.args)
                node.update_arg(0, copy)

    def function(x):
        y = x.sin()
        y[:, 1].mul_(2)
        return y + 1

    check_compiled(differentiated(function), passes={"forward": by_columns})


def test_a_result_may_become_a_view_of_another_shape():
    def without_the_product(module):
        (view,) = module.graph.find_nodes(op="call_function", target=aten.view.default)
        with module.graph.inserting_before(view):
            x = view.args[0].args[0]
            view.update_arg(0, module.graph.call_function(aten.view.default, (x, [6, 2])))

    check_compiled(
        differentiated(lambda x: (x * 1).view(12)), passes={"forward": without_the_product}
    )


def test_a_forward_pass_sees_each_functional_graph_once():
    seen = []

    def look(module):
        ops = [node for node in module.graph.nodes if node.op == "call_function"]
        assert all("val" in node.meta and node.stack_trace for node in ops)
        seen.append([str(node.target) for node in ops])

    def function(x):
        return (x * 2).relu_()

    for x in (leaf(3), torch.ones(3)):
        minidynamo.compile(function, passes={"forward": look})(x)
    assert seen == [["aten.mul.Tensor", "aten.relu.default"]] * 2


def test_a_pass_knows_the_modules_without_anybody_watching():
    seen = set()

    def look(module):
        seen.update(x.meta["modules"][-1] for x in module.graph.nodes if x.op == "call_function")

    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU())
    minidynamo.compile(model, passes={"forward": look, "joint": look})(leaf(2, 3))
    assert {cls for _, cls in seen} == {"Linear", "GELU"}


def test_a_double_backward_is_that_of_the_edited_graph():
    def second(function):
        x = leaf(3, 4)
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    passes = {"forward": sin_to_tanh}
    compiled = minidynamo.compile(lambda x: x.view(-1).sin() ** 2, passes=passes, dynamic=True)
    assert_same(second(compiled), second(lambda x: x.view(-1).tanh() ** 2))


def test_a_joint_pass_changes_both_passes_and_what_is_saved():
    def straight_through(module):
        """`exp` for the result, and the gradient as it comes."""
        retarget(aten.sin.default, torch.exp)(module)
        (product,) = module.graph.find_nodes(op="call_function", target=aten.mul.Tensor)
        assert product.meta["backward"]
        product.replace_all_uses_with(product.args[0])

    x = leaf(4)
    story = minidynamo.explain(lambda x: x.sin(), passes={"joint": straight_through})(x)
    story.result.backward(torch.full((4,), 2.0))
    assert_same((story.result.detach(), x.grad), (x.detach().exp(), torch.full((4,), 2.0)))
    assert not story.saved_tensors and "exp" in story.text("joint")


def test_a_node_that_both_passes_use_is_a_forward_one():
    def through_a_copy(module):
        (power,) = module.graph.find_nodes(op="call_function", target=aten.exp.default)
        with module.graph.inserting_after(power):
            copy = module.graph.call_function(torch.clone, (power,))
        for user in reversed([*power.users]):
            if user is not copy:
                user.replace_input_with(power, copy)

    check_compiled(differentiated(lambda x: x.exp() * 2), passes={"joint": through_a_copy})


def test_a_result_cannot_depend_on_a_gradient():
    def backwards(module):
        (sine,) = module.graph.find_nodes(op="call_function", target=aten.sin.default)
        sine.replace_all_uses_with(module.graph.find_nodes(op="placeholder")[-1])

    with pytest.raises(ExtensionError, match="joint pass backwards.*sin is needed before"):
        minidynamo.compile(lambda x: x.sin(), passes={"joint": backwards})(leaf(4))


@pytest.mark.parametrize("level", ["forward", "joint"])
def test_a_pass_that_raises_is_named_before_any_write(level):
    def function(x, count):
        count.add_(1)
        return x.sin()

    count = torch.zeros(())
    with pytest.raises(ExtensionError, match=f"the {level} pass <lambda> failed: ZeroDivision"):
        minidynamo.compile(function, passes={level: lambda module: 1 / 0})(leaf(3), count)
    assert count == 0
    with pytest.raises(ValueError, match=f"never reaches the level '{level}'"):
        minidynamo.compile(function, backend="eager", passes={level: print})


@pytest.mark.parametrize("level", ["forward", "joint"])
def test_check_mode_names_the_pass_and_the_node(level):
    passes = {"forward": [copy_of], "joint": [copy_of]}
    passes[level] += [sin_to_tanh, copy_of]
    with pytest.raises(CheckError, match=f"the {level} pass swap disagrees") as caught:
        minidynamo.compile(lambda x: x.exp().sin() * 2, passes=passes, check=True)(leaf(3))
    assert (caught.value.culprit_pass, caught.value.node) == ("swap", "sin")
