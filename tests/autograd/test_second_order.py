"""A backward pass that is itself differentiated gives eager's values, or raises."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, of_kind
from torch import nn
from torch.autograd import functional, grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events
from minidynamo.autograd import backward
from minidynamo.events.lowering import GraphLowered, GraphNotLowered, RanEagerly


def leaf(*shape):
    return torch.randn(shape, dtype=torch.double, requires_grad=True)


def compiled(function, **options):
    return minidynamo.compile(function, backend="numpy", fullgraph=True, **options)


def compare(step, function, **options):
    torch.manual_seed(0)
    with events.recording() as record:
        got = step(compiled(function, **options))
    torch.manual_seed(0)
    assert_same(got, step(function))
    assert not of_kind(record, GraphNotLowered)
    assert of_kind(record, RanEagerly)
    return record


def penalty_of(loss, *inputs):
    return sum(each.square().sum() for each in grad(loss, inputs, create_graph=True))


def saved_by_a_later_op(x, w):
    features = x @ w
    return features, features.sin().sum()


def saved_by_its_own_op(x, w):
    features = (x @ w).tanh()
    return features, (features * 2).sum()


def returned_as_a_view(x, w):
    features = (x @ w).exp().t()
    return features, features.cos().sum()


def written_in_place(x, w):
    features = (x @ w).sigmoid_()
    return features, features.pow(3).sum()


def one_of_several_results(x, w):
    values, vectors = torch.linalg.eigh(x @ w + (x @ w).t())
    return values, (vectors.square() * values).sin().sum()


def inside_a_checkpoint(x, w):
    features = checkpoint(lambda x: (x @ w).tanh(), x, use_reentrant=False)
    return features, features.sin().sum()


WITH_FEATURES = [
    saved_by_a_later_op,
    saved_by_its_own_op,
    returned_as_a_view,
    written_in_place,
    one_of_several_results,
    inside_a_checkpoint,
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", WITH_FEATURES)
def test_hooks_and_derivatives_by_results_up_to_third_order(program, dynamic):
    def step(function):
        x, w, seen = leaf(3, 3), leaf(3, 3), []
        features, loss = function(x, w)
        features.register_hook(lambda gradient: seen.append(gradient.detach()) or gradient * 3)
        second = penalty_of(loss, x, w)
        by_features = grad(second, features, retain_graph=True, allow_unused=True)
        third = penalty_of(second, x)
        return by_features, grad(third + loss, (x, w, features)), seen

    compare(step, program, dynamic=dynamic)


@pytest.mark.parametrize("program", [saved_by_its_own_op, inside_a_checkpoint])
def test_hook_on_a_result_that_nobody_holds(program):
    def step(function):
        x, w = leaf(3, 3), leaf(3, 3)
        features, loss = function(x, w)
        features.register_hook(lambda gradient: gradient * 3)
        del features
        return grad(penalty_of(loss, x), w)

    compare(step, program)


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("write", [lambda x: x.tanh_(), lambda x: x[1:].tanh_().sum().detach()])
def test_hook_on_an_input_that_was_written(write, is_view):
    def step(function):
        x = leaf(3, 3)
        hidden = (x * 2).t() if is_view else x * 2
        function(hidden)
        loss = (hidden + 1).sin().sum()
        hidden.register_hook(lambda gradient: gradient * 3)
        if not is_view:
            del hidden
        return grad(penalty_of(loss, x), x)

    compare(step, write)


def test_gradient_that_does_not_depend_on_an_input_leaves_it_alone():
    def step(function):
        x, y = leaf(3), leaf(3)
        slopes = grad(function(x, y)[1], (x, y), create_graph=True)
        y.register_hook(lambda gradient: 1 / 0)
        slopes[0].sum().backward()
        return x.grad, y.grad

    compare(step, lambda x, y: (z := x * 2, (z.sin() + y.cos()).sum()))


@pytest.mark.parametrize("vectorize", [False, True])
def test_jacobians_and_hessians(vectorize):
    def step(function):
        x, w = leaf(2, 2), leaf(2, 2)
        hessian = functional.hessian(lambda x: function(x, w)[1], x, vectorize=vectorize)
        product = functional.hvp(lambda w: function(x, w)[1], w, torch.ones_like(w))
        features, _ = function(x, w)
        rows = torch.eye(4, dtype=torch.double).view(4, 2, 2)
        (jacobian,) = grad(features, x, rows, create_graph=True, is_grads_batched=True)
        return hessian, product, grad(jacobian.square().sum(), (features, w))

    compare(step, saved_by_its_own_op)


def test_inner_steps_of_meta_learning_through_several_stages(monkeypatch):
    monkeypatch.setattr(backward, "_LEAST_BYTES", 1)

    def program(x, *weights):
        for weight in weights:
            x = F.dropout(F.layer_norm(x @ weight, (4,)).tanh(), 0.1)
        return x.square().mean()

    def step(function):
        x = torch.randn(5, 4).double()
        weights = start = [leaf(4, 4) for _ in range(3)]
        for _ in range(2):
            slopes = grad(function(x, *weights), weights, create_graph=True)
            weights = [each - 0.1 * slope for each, slope in zip(weights, slopes)]
        return grad(function(x, *weights), start)

    record = compare(step, program)
    assert sum(each.level == "backward" for each in of_kind(record, GraphLowered)) > 2


def test_penalty_through_a_checkpoint_that_updates_running_statistics_twice():
    def program(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True).sin().sum()

    def step(function):
        x, statistics = leaf(5, 3), [torch.rand(3).double() for _ in range(2)]
        loss = checkpoint(function, x, *statistics, use_reentrant=False)
        return grad(penalty_of(loss, x), x)

    compare(step, program)


@pytest.mark.parametrize("returns_features", [False, True])
@pytest.mark.parametrize("adds_loss", [False, True])
def test_checkpoint_updates_running_statistics_once_in_each_pass(adds_loss, returns_features):
    def program(x, mean, variance):
        features = F.batch_norm(x * x, mean, variance, training=True).tanh()
        return features.sin().sum(), features if returns_features else None

    def step(function):
        x, statistics = leaf(5, 3), [torch.rand(3).double() for _ in range(2)]
        loss, _ = checkpoint(function, x, *statistics, use_reentrant=False)
        penalty = penalty_of(loss, x)
        after_the_first = [each.clone() for each in statistics]
        return grad(penalty + loss if adds_loss else penalty, x), after_the_first, statistics

    compare(step, program)


def test_checkpoint_does_not_run_again_for_a_pass_that_needs_nothing_from_it():
    def program(x, weight, mean, variance):
        features = F.batch_norm(x * x, mean, variance, training=True).tanh()
        return (features @ weight).sum(), features

    def step(function):
        x, weight, statistics = leaf(5, 3), leaf(3, 3), [torch.rand(3).double() for _ in range(2)]
        loss, _ = checkpoint(function, x, weight, *statistics, use_reentrant=False)
        return grad(penalty_of(loss, x), weight), statistics

    compare(step, program)


def test_penalty_through_layers_that_write_to_their_buffers():
    def step(compile):
        torch.manual_seed(0)
        first = nn.Conv2d(2, 4, 3)
        layers = first, nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True), nn.Conv2d(4, 1, 2), nn.Sigmoid()
        model, x = nn.Sequential(*layers).double(), leaf(3, 2, 5, 5)
        critic = compile(model)
        penalty_of(critic(x).sum() - critic(x * 2).sum(), x).backward()
        return [each.grad for each in model.parameters()], list(model.buffers())

    assert_same(step(lambda model: minidynamo.compile(model, backend="numpy")), step(lambda x: x))
    assert minidynamo.stats().kernels


@pytest.mark.parametrize("program", [saved_by_its_own_op, inside_a_checkpoint])
def test_graph_of_a_second_order_pass_is_freed(program):
    x, w = leaf(3, 3), leaf(3, 3)
    features, loss = compiled(program)(x, w)
    penalty = penalty_of(loss, x)
    references = [weakref.ref(each) for each in (features, loss.grad_fn, features.grad_fn)]
    del features, loss, penalty
    gc.collect()
    assert [each() for each in references] == [None] * 3


def shifted(x, shift):
    return (x + shift).sin().sum()


@pytest.mark.parametrize(
    "change",
    [
        lambda shift: np.copyto(shift.detach().numpy(), 0),
        lambda shift: shift.data.add_(1e-7),
        lambda shift: setattr(shift, "data", torch.zeros(3)),
        lambda shift: setattr(shift, "data", torch.zeros(1).double()),
        lambda shift: shift.untyped_storage().resize_(0),
    ],
)
def test_input_that_has_changed_unnoticed_is_refused(change):
    x, shift = leaf(3), leaf(3)
    loss = compiled(shifted)(x, shift)
    change(shift)
    with pytest.raises(RuntimeError, match="has been modified|has changed"):
        penalty_of(loss, x)


def test_change_that_no_gradient_depends_on_is_allowed():
    def step(function):
        x, shift = leaf(3), leaf(3)
        loss = function(x, shift)
        shift.detach().add_(1)
        return grad(penalty_of(loss, x), x)

    compare(step, lambda x, shift: (x.sin() + shift).sum())


def test_saved_input_that_changes_between_the_orders_raises_as_in_eager():
    x = leaf(3)
    hidden = x * 2
    penalty = penalty_of(compiled(lambda x: x.sin().sum())(hidden), x)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        penalty.backward()


def test_large_input_is_not_copied_for_a_replay():
    def remember(bank, y):
        bank[3] = y.detach()
        return (y * bank[5].clone()).sin().sum()

    def count(bank, y):
        bank[3] += 1
        return (y * bank[3]).sin().sum()

    def step(function):
        y = leaf(256)
        return grad(penalty_of(function(torch.randn(256, 256).double(), y), y), y)

    compare(step, remember)
    with pytest.raises(RuntimeError, match="by the graph itself"):
        step(compiled(count))


def test_global_state_is_that_of_the_first_run():
    def attend(q):
        scale = torch.linspace(0.1, 1, 4)
        return F.scaled_dot_product_attention(q, q * scale, q).sum()

    def step(function):
        q = leaf(1, 2, 3, 4)
        torch.set_default_dtype(torch.double)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                loss = function(q)
        finally:
            torch.set_default_dtype(torch.float)
        with torch.autocast("cpu"):
            return grad(penalty_of(loss, q), q)

    compare(step, attend)


def test_graph_that_turns_gradients_on_itself():
    def program(x):
        frozen = x.cos()
        with torch.enable_grad():
            return (x * frozen).sin().sum()

    def step(function):
        x = leaf(3)
        with torch.no_grad():
            loss = function(x)
        return grad(penalty_of(loss, x), x)

    compare(step, program)


CALLS = []


@torch.library.custom_op("second_order_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    CALLS.append("op")
    return x * 2 + len(CALLS), x * 3


counted.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
counted.register_autograd(lambda ctx, first, second: first * 2 + second * 3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_custom_op_runs_once(dynamic):
    def program(x):
        shift, unused = counted(x.detach().cos())
        return (x * shift + counted(shift)[1]).sin().sum()

    def step(function):
        CALLS.clear()
        x = leaf(3)
        return grad(penalty_of(function(x), x), x), list(CALLS)

    compare(step, program, dynamic=dynamic)


def test_gradient_passes_through_a_custom_op():
    def step(function):
        CALLS.clear()
        x = leaf(3)
        return grad(penalty_of(function(x).sum(), x), x), list(CALLS)

    compare(step, lambda x: torch.mul(*counted(x.sin())).tanh() * x)


@torch.library.custom_op("second_order_tests::only_computes", mutates_args=())
def only_computes(x: torch.Tensor) -> torch.Tensor:
    return x * 5


only_computes.register_fake(torch.empty_like)
only_computes.register_autograd(lambda ctx, gradient: gradient * 5)


@pytest.mark.parametrize("wrap", [lambda function: function, minidynamo.allow_in_graph])
def test_custom_ops_with_and_without_effects_in_one_graph(wrap):
    @wrap
    def both(x):
        with torch.no_grad():
            scale = only_computes(x)
        return only_computes(torch.mul(*counted(only_computes(x.sin()))).cos()) * scale

    def step(function):
        CALLS.clear()
        x = leaf(3)
        return grad(penalty_of(function(x), x), x), list(CALLS)

    compare(step, lambda x: both(x).tanh().sum())


@minidynamo.allow_in_graph
def allowed(x, power):
    CALLS.append("allowed")
    with torch.no_grad():
        scale = x.abs() + torch.tensor([1.0, 2.0])
    y = (x * scale).view(x.size(0) * 2) ** power
    y[0] = 0
    return y, x


@pytest.mark.parametrize("dynamic", [False, True])
def test_function_under_allow_in_graph_is_not_called_again(dynamic):
    def step(function):
        found = []
        for rows in (3, 5):
            x = leaf(rows, 2)
            loss = function(x)
            CALLS.clear()
            found += [grad(penalty_of(loss, x), x), list(CALLS)]
        return found

    compare(step, lambda x: allowed(x.sin(), 3)[0].tanh().sum(), dynamic=dynamic)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        CALLS.append("function")
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_autograd_function_under_allow_in_graph_is_not_called_again():
    rounded = minidynamo.allow_in_graph(lambda x: StraightThrough.apply(x))
    x = leaf(3)
    loss = compiled(lambda x: rounded(x).sin().sum())(x)
    CALLS.clear()
    assert_same(grad(penalty_of(loss, x), x)[0], -(2 * x.detach().round()).sin())
    assert not CALLS
