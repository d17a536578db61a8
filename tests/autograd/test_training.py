"""The compiled backward pass gives what eager autograd gives."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from autograd.subgraph_checks import compare
from harness import of_kind
from lowering.checks import assert_same, check, lowered

from minidynamo import events
from minidynamo.events.lowering import RanEagerly
from minidynamo.events.tracing import GraphCaptured


def leaf(*shape):
    return torch.randn(shape, dtype=torch.double, requires_grad=True)


def leaves():
    return leaf(4, 6), leaf(4, 6)


def computed():
    return leaf(4, 6) * 1, leaf(4, 6) * 1


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, value, gate):
        ctx.save_for_backward(value)
        return value * (gate > 0) * scale

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * 5, gradient * ctx.saved_tensors[0]


def broadcast_and_promote(x, y):
    return ((x[0].float() * y).tanh() + x.sum(),)


def results_that_depend_on_each_other(x, y):
    features = F.linear(x[None], y)
    hidden = features.sigmoid()
    return hidden.square().sum(), features, hidden, features[0, 1:], x


def one_gradient_for_two_inputs(x, y):
    return ((x + y).view(-1).exp(), x + y)


def some_results_without_gradients(x, y):
    z = x * y
    with torch.no_grad():
        frozen, window = z.exp(), z[1:]
    return z.detach(), frozen, (z * frozen).max(1)[0], z.argmax(), window * z[1:]


def writes_inside(x, y):
    z = x * y
    z[:, 1:3] *= y[:, :2].exp()
    z[0] = 0
    z.t()[2].clamp_(min=0)
    return z.relu_(), z[1]


def dropout_and_attention(x, y):
    query = F.dropout(x.t(), 0.3).t()[None, None]
    return (F.scaled_dot_product_attention(query, query, y[None, None], is_causal=True),)


def indexing_and_losses(x, y):
    labels = torch.tensor([1, 0, 3, 3])
    return (F.cross_entropy(F.embedding(labels, x) + y[labels], labels), *torch.var_mean(x, 0))


def custom_function(x, y):
    return (Gate.apply(2.0, x, x) + Gate.apply(3.0, x, y),)


def result_unrelated_to_one_input(x, y):
    return (x.sin() * y.detach(), (y > 0).double())


PROGRAMS = [
    broadcast_and_promote,
    results_that_depend_on_each_other,
    one_gradient_for_two_inputs,
    some_results_without_gradients,
    writes_inside,
    dropout_and_attention,
    indexing_and_losses,
    custom_function,
    result_unrelated_to_one_input,
]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("make_inputs", [leaves, computed])
@pytest.mark.parametrize("program", PROGRAMS)
def test_same_as_eager(program, make_inputs, symbolic):
    with events.recording() as record:
        compiled = check(program, make_inputs, symbolic=symbolic)
    assert compiled.graphs("backward")
    assert not any(isinstance(each, RanEagerly) for each in record)


def second_derivatives(function):
    torch.manual_seed(0)
    x, y = leaves()
    outputs = function(x * 1, y)
    total = sum(each.square().sum() for each in outputs if each.requires_grad)
    first = torch.autograd.grad(total, (x, y), create_graph=True, allow_unused=True)
    (total + sum(each.square().sum() for each in first if each is not None)).backward()
    return first, x.grad, y.grad, torch.rand(())


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "program", [each for each in PROGRAMS if each is not dropout_and_attention]
)
def test_double_backward(program, symbolic):
    compiled = lowered(program, leaf(4, 6) * 1, leaf(4, 6), symbolic=symbolic)
    torch.testing.assert_close(second_derivatives(compiled), second_derivatives(program))


def test_double_backward_sees_the_same_random_numbers_and_the_old_inputs():
    def program(x, y):
        x.mul_(y)
        return (F.dropout(x.tanh(), 0.5) * y,)

    compiled = lowered(program, leaf(4, 6) * 1, leaf(4, 6))
    torch.testing.assert_close(second_derivatives(compiled), second_derivatives(program))


def test_gradcheck():
    inputs = leaf(2, 3), leaf(2, 3)
    compiled = lowered(results_that_depend_on_each_other, *inputs)
    assert torch.autograd.gradcheck(compiled, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(compiled, inputs)


def test_unused_result_gives_no_gradient():
    def heads(shared, main, spare):
        trunk = shared.exp()
        return (trunk * main).tanh(), (trunk * 0 * spare).sqrt()

    inputs = leaf(3), leaf(3), leaf(3)
    lowered(heads, *inputs)(*inputs)[0].sum().backward()
    assert inputs[2].grad is None
    torch.testing.assert_close(
        [inputs[0].grad, inputs[1].grad],
        [*torch.autograd.grad(heads(*inputs)[0].sum(), inputs[:2])],
    )


def test_independent_results_can_each_run_backward():
    x, y = leaves()
    first, second = lowered(lambda a, b: (a.sin().sum(), b.cos().sum()), *computed())(
        x.exp(), y.exp()
    )
    first.backward()
    second.backward()
    torch.testing.assert_close(y.grad, -y.exp().sin() * y.exp())


def test_hooks_and_gradients_of_results_that_others_depend_on():
    def run(function):
        torch.manual_seed(0)
        x, y = leaves()
        loss, features, hidden, *_ = function(x, y)
        hidden.register_hook(lambda gradient: gradient * 3)
        features.retain_grad()
        by_hidden = torch.autograd.grad(loss, hidden, retain_graph=True)
        loss.backward()
        return by_hidden, features.grad, x.grad, y.grad

    program = results_that_depend_on_each_other
    torch.testing.assert_close(run(lowered(program, *leaves())), run(program))


def test_one_result_of_an_op_with_several():
    def program(x):
        return tuple(torch.linalg.svd(x, full_matrices=False))

    x = torch.eye(3, dtype=torch.double, requires_grad=True)  # Zeros for U would give NaN here.
    lowered(program, x)(x)[1].sum().backward()
    torch.testing.assert_close(x.grad, x.detach())


def test_second_backward_works_if_eager_saves_nothing():
    x = leaf(3)
    (loss,) = lowered(lambda x: ((1 - x).cumsum(0).sum(),), x)(x)
    loss.backward()
    loss.backward()
    assert x.grad.tolist() == [-6, -4, -2]


def test_second_backward_raises_if_eager_saves_only_a_number():
    x = leaf(3)
    (loss,) = lowered(lambda x: ((x * 2).sum(),), x)(x)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_second_backward_needs_retain_graph():
    x = leaf(3)
    (loss,) = lowered(lambda x: (x.sin().sum(),), x)(x)
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * x.cos())
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize(
    "program",
    [
        lambda x, y: ((x * 2).sin(),),
        lambda x, y: (x.sin(),),
        lambda x, y: (x.exp(),),
        lambda x, y: (z := x + y, (z * 2).sin()),
        lambda x, y: (x + y, (x + y).sin()),
        lambda x, y: (z := x.view(2, 2, 6) @ y.t(), z.sin()),
        lambda x, y: (z := x.view(2, 2, 6) @ y.t(), (z + 1).sin()),
    ],
)
@pytest.mark.parametrize("target", ["input", "result"])
def test_later_write_breaks_the_backward_pass_only_if_it_does_in_eager(program, target):
    def run(function):
        torch.manual_seed(0)
        x, y = leaves()
        hidden = x * 1
        results = function(hidden, y)
        (hidden if target == "input" else results[0]).mul_(3)
        try:
            results[-1].sum().backward()
        except RuntimeError as error:
            return torch.tensor("inplace operation" in str(error))
        return x.grad

    torch.testing.assert_close(run(lowered(program, leaf(4, 6) * 1, leaf(4, 6))), run(program))


def test_write_to_an_input_joins_its_history():
    def program(x, y):
        before = x * 2
        x[1:].mul_(y[1:]).add_(1)
        return x.detach(), before + x.sin(), x[0]

    check(program, computed)
    check(program, lambda: (torch.randn(4, 6).double(), leaf(4, 6)))


def test_parameter_updated_without_grad():
    def program(x, y):
        with torch.no_grad():
            y.clamp_(-0.5, 0.5)
        return (x * y,)

    check(program, leaves)


def test_batch_norm_twice_before_one_backward():
    def program(x, weight, mean, variance):
        return (F.batch_norm(x, mean, variance, weight, training=True),)

    def make_inputs():
        return leaf(4, 6), leaf(6), torch.zeros(6).double(), torch.ones(6).double()

    def twice(function):
        return lambda x, *rest: function(*function(x, *rest), *rest)

    assert_same(twice(program), twice(check(program, make_inputs)), make_inputs)


def test_autocast():
    def program(x, weight):
        with torch.autocast("cpu"):
            return (F.linear(F.linear(x, weight).relu(), weight).float(),)

    check(program, lambda: [torch.randn(6, 6, requires_grad=True) for _ in "xw"])


def test_gradient_arrives_in_another_layout():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    compiled = lowered(lambda x: (x.sin(),), x)
    for gradient in (torch.randn(2, 3, 4, 5), torch.randn(5).expand(2, 3, 4, 5)):
        torch.testing.assert_close(
            torch.autograd.grad(compiled(x), x, gradient)[0], gradient * x.cos()
        )


def test_cheap_ops_are_recomputed_instead_of_saved():
    def program(x, weight):
        h = x @ weight
        return ((0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h**3)))).sum(),)

    partition = check(program, lambda: (leaf(32, 8), leaf(8, 16))).partition
    assert [each.name for each in partition.saved if not each.is_input] == ["mm"]
    assert partition.saved_bytes == 32 * 16 * 8 == partition.bytes_without_recomputation / 4
    assert "tanh" in partition.recomputed


def test_dropout_saves_one_byte_for_each_element():
    assert lowered(lambda x: (F.dropout(x),), leaf(10, 10)).partition.saved_bytes == 100


def test_long_backward_frees_saved_tensors_on_the_way():
    def program(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return (x.sum(),)

    def make_inputs():
        return [torch.randn(8192, 64) / 8, *(torch.eye(64).requires_grad_() for _ in range(6))]

    compiled = check(program, make_inputs)
    assert len(compiled.graphs("backward")) > 2
    inputs, saved, alive = make_inputs(), [], []

    def pack(tensor):
        saved.append(weakref.ref(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        (loss,) = compiled(*inputs)
    for weight in (inputs[1], inputs[-1]):
        weight.register_hook(lambda _: alive.append(sum(each() is not None for each in saved)))
    loss.backward()
    assert alive[0] > alive[1]


def test_adding_a_result_to_its_input_leaks_nothing():
    x = leaf(3) * 1
    x += lowered(lambda x: (x * 2,), x)(x)[0]
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "program, reason",
    [
        (lambda x, y: (x.detach().requires_grad_() * y,), "new leaf"),
        (lambda x, y: (x.detach_() * y,), "requires grad"),
        (lambda x, y: (y + x[x > 9].sum(),), "data"),
        (lambda x, y: (x.sgn() * y,), "backward pass cannot be traced"),
    ],
)
def test_graph_that_cannot_be_exact_runs_as_it_is(program, reason):
    assert reason in check(program, computed, may_refuse=True).refusals[0]


@pytest.mark.parametrize(
    "program",
    [
        lambda x, n, r: (x * r, r * x / n, (n - x) * (x + r), r / x),
        lambda x, n, r: (x.addcmul(x, x, value=r), x.add(x.sin(), alpha=r)),
        lambda x, n, r: (x.clamp(max=r), x.masked_fill(x > r, n), torch.where(x > 0, x, r), x % r),
        lambda x, n, r: (x.mean(0) / x.size(0) ** 0.5, x.var(1) * n, F.leaky_relu(x, r)),
    ],
)
def test_numbers_that_change_reach_the_backward_pass(program):
    compiled = check(program, lambda: (leaf(4, 6), 3, 0.5), symbolic=True)
    assert not compiled.shape_env.fixed
    assert_same(program, compiled, lambda: (leaf(5, 7), 4, 0.25))


def test_derivative_that_needs_a_plain_number_is_named():
    compiled = check(lambda x, r: (x.lerp(x.sin(), r),), lambda: (leaf(3), 0.5), symbolic=True)
    assert [op for _, op in compiled.shape_env.fixed] == ["LerpBackward0"]
    assert "test.py" in compiled.shape_env.fixed_at[0]


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers(kind):
    layer = kind(4, 3)
    names = [name for name, _ in layer.named_parameters()]

    def program(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights)), x)[:1]

    def make_inputs():
        return torch.randn(5, 2, 4), *(x.detach().requires_grad_() for x in layer.parameters())

    refusals = check(program, make_inputs, may_refuse=True).refusals
    assert all(kind is torch.nn.LSTM and "grad mode" in each for each in refusals)


def test_double_backward_refuses_an_input_that_has_changed_since():
    x, bias = leaves()
    (loss,) = lowered(lambda x, bias: ((x + bias).sin().sum(),), x, bias)(x, bias)
    bias.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize("backend", ["eager", "aten", "numpy"])
@pytest.mark.parametrize("view", [lambda x: x[:], lambda x: (x * 2).unbind()[0]])
def test_a_write_to_a_view_that_autograd_forbids_is_no_fault_of_ours(backend, view):
    def program(compile):
        compile(lambda y: y.mul_(2))(view(leaf(2, 3)))

    assert of_kind(compare(program, raises=True, backend=backend), GraphCaptured)
