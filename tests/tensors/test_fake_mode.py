"""What running an op on fakes reports, refuses, and leaves alone."""

import operator
import warnings

import pytest
import torch
import torch.nn.functional as F

from minidynamo.tensors import FakeMode, NeedsData, expression_of, hint_of, refusal, storage_of


@pytest.fixture
def mode():
    return FakeMode()


def symbolic(mode, real, names):
    sizes = {d: mode.shape_env.new_symbol(n, real.size(d), True) for d, n in enumerate(names)}
    return mode.from_real(real, sizes)


def test_fake_has_the_metadata_and_leafness_of_the_real_tensor(mode):
    leaf = torch.ones(4, 6, dtype=torch.double, requires_grad=True)
    for real in (leaf, leaf.t()[1::2], leaf.detach().expand(2, 4, 6)):
        fake = mode.from_real(real)
        for name in ("shape", "dtype", "device", "requires_grad", "is_leaf", "ndim"):
            assert getattr(fake, name) == getattr(real, name)
        assert (fake.stride(), len(fake)) == (real.stride(), len(real))
        assert fake.is_contiguous() == real.is_contiguous()


def test_strides_are_symbolic_only_if_dense(mode):
    dense = symbolic(mode, torch.ones(3, 4, 5).permute(2, 0, 1), "abc")
    assert [str(expression_of(each)) for each in dense.stride()] == ["1", "a * c", "a"]
    assert symbolic(mode, torch.ones(3, 9)[:, :4], "de").stride() == (9, 1)


def test_refusals():
    dense = torch.ones(2, 2)
    odd = [dense.to_sparse(), dense.to("meta"), dense.cfloat().conj(), dense.cfloat().conj().imag]
    assert all(map(refusal, odd)) and refusal(dense) is None
    torch.vmap(lambda row: odd.append(refusal(row)) or row)(dense)
    assert "torch.func" in odd[-1]


def test_ops_that_return_their_argument(mode):
    x = mode.from_real(torch.ones(3))
    for function in (lambda x: x.add_(1), torch.Tensor.contiguous, lambda x: x.to(torch.float)):
        assert mode.run(function, (x,))[0] is x


def test_writes_name_the_storage_behind_a_view(mode):
    x, y = mode.from_real(torch.ones(3, 3)), mode.from_real(torch.ones(3))
    row, effects = mode.run(operator.getitem, (x, 0))
    assert storage_of(row) is storage_of(x) and not effects.written
    assert mode.run(operator.iadd, (row, y))[1].written == {storage_of(x)}
    assert mode.run(F.batch_norm, (x, y, mode.from_real(y)), {"training": True})[1].written > {
        storage_of(y)
    }
    assert not mode.run(F.batch_norm, (x, y, y))[1].written


@pytest.mark.needs("nn")
@pytest.mark.parametrize(
    "function, random, may_raise",
    [
        (lambda x, n: (x / n).softmax(0) @ x, False, False),
        (lambda x, n: n // 2 + x // x, False, False),
        (lambda x, n: F.scaled_dot_product_attention(*[x[None, None]] * 3), False, False),
        (lambda x, n: n // n, False, True),
        (lambda x, n: x[n], False, True),
        (lambda x, n: x.masked_fill(x > 0, x.sum()), False, False),
        (lambda x, n: x.half().masked_fill(x > 0, x.sum()), False, True),
        (lambda x, n: F.embedding(n, x), False, True),
        (lambda x, n: torch.linalg.inv(x), False, True),
        (lambda x, n: F.dropout(x), True, False),
        (lambda x, n: torch.multinomial(x, 1), True, True),
    ],
)
def test_effects(mode, function, random, may_raise):
    state = torch.get_rng_state()
    fakes = mode.from_real(torch.ones(3, 3)), mode.from_real(torch.ones(3, dtype=torch.long))
    _, effects = mode.run(function, fakes)
    assert (effects.random, effects.may_raise, effects.opaque) == (random, may_raise, False)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(
    "function, arguments",
    [
        (torch.Tensor.item, lambda x, n: (x[0, 0],)),
        (bool, lambda x, n: (x[0, 0],)),
        (torch.Tensor.tolist, lambda x, n: (x,)),
        (torch.Tensor.data_ptr, lambda x, n: (x,)),
        (torch.Tensor.storage_offset, lambda x, n: (x,)),
        (torch.nonzero, lambda x, n: (x,)),
        (torch.unique, lambda x, n: (n,)),
        (operator.getitem, lambda x, n: (x, x > 0)),
        (torch.tensor, lambda x, n: ([x[0, 0]],)),
        (torch.tensor_split, lambda x, n: (x, n)),
        (F.one_hot, lambda x, n: (n,)),
        (torch.Tensor.to_sparse, lambda x, n: (x,)),
        (torch.Tensor.t_, lambda x, n: (x,)),
        (operator.iadd, lambda x, n: (x[1:], x[:-1])),
        (operator.iadd, lambda x, n: (n.expand(2, -1), 1)),
    ],
)
def test_needs_data(mode, function, arguments, is_symbolic):
    x = symbolic(mode, torch.ones(3, 4), "ab" * is_symbolic)
    n = symbolic(mode, torch.ones(3, dtype=torch.long), "c" * is_symbolic)
    args, _ = mode.run(arguments, (x, n))
    with pytest.raises(NeedsData):
        mode.run(function, args)


def test_interleaved_views_may_be_copied_into_each_other(mode):
    x = symbolic(mode, torch.ones(5, 8), "ab")
    _, effects = mode.run(lambda x: x[:, :2].copy_(x[:, -2:]), (x,))
    assert effects.written and not mode.shape_env.fixed


def test_warnings_are_reported_each_time_and_not_shown(mode):
    x = mode.from_real(torch.ones(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            assert mode.run(F.softmax, (x,))[1].warned
            assert mode.run(lambda x: x[:1].std(), (x,))[1].warned
        assert not mode.run(torch.std, (x,))[1].warned


@pytest.mark.needs("nn")
def test_changing_numbers_are_not_fixed(mode):
    x = mode.from_real(torch.ones(5, 6, 7))
    step, rate = (
        mode.shape_env.new_symbol("step", 2, False),
        mode.shape_env.new_symbol("rate", 0.1, False),
    )
    for function, args, kwargs, shape in [
        (operator.mul, (rate, x), {}, (5, 6, 7)),
        (operator.sub, (step, x), {}, (5, 6, 7)),
        (operator.pow, (x, rate), {}, (5, 6, 7)),
        (torch.add, (x, x), {"alpha": rate}, (5, 6, 7)),
        (operator.getitem, (x, step), {}, (6, 7)),
        (operator.getitem, (x, (None, step, ..., step - 1)), {}, (1, 6)),
        (operator.getitem, (x, (slice(step, None), step)), {}, (3, 7)),
        (torch.tensor, (rate,), {}, ()),
    ]:
        assert tuple(map(hint_of, mode.run(function, args, kwargs)[0].shape)) == shape
    mode.run(operator.setitem, (x, (slice(None), step), rate))
    mode.run(torch._foreach_add_, ([x], [x]), {"alpha": rate})
    assert not mode.shape_env.fixed


@pytest.mark.needs("nn")
@pytest.mark.parametrize(
    "options",
    [
        {"scale_factor": 2},
        {"scale_factor": (1.5, 0.7), "mode": "bilinear"},
        {"size": 9, "mode": "bicubic"},
    ],
)
def test_interpolate_keeps_sizes_symbolic(mode, options):
    real = torch.ones(2, 3, 6, 10)
    fake, _ = mode.run(F.interpolate, (symbolic(mode, real, "abcd"),), options)
    assert tuple(map(hint_of, fake.shape)) == F.interpolate(real, **options).shape
    assert not mode.shape_env.fixed


def test_op_without_a_rule_says_that_it_fixed_a_size(mode):
    result, _ = mode.run(torch.linalg.matrix_exp, (symbolic(mode, torch.ones(3, 3), "a"),))
    assert result.shape == (3, 3)
    assert [(str(expr), op) for expr, op in mode.shape_env.fixed] == [("a", "linalg_matrix_exp")]


def test_huge_tensors_cost_nothing(mode):
    x, _ = mode.run(torch.empty, (2**20, 2**20))
    assert mode.run(lambda x: (x @ x).relu().t().sum(0), (x,))[0].shape == (2**20,)


def test_grad_mode_autocast_and_inference_mode_apply(mode):
    weight = mode.from_real(torch.ones(3, 3, requires_grad=True))
    assert mode.run(F.linear, (weight, weight))[0].grad_fn is not None
    with torch.no_grad(), torch.autocast("cpu"):
        result, _ = mode.run(F.linear, (weight, weight))
    assert (result.dtype, result.requires_grad) == (torch.bfloat16, False)
    with torch.inference_mode():
        (new, view), _ = mode.run(lambda w: (F.linear(w, w).t(), w.t()), (weight,))
    assert new.is_inference() and not view.is_inference()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        mode.run(torch.Tensor.zero_, (weight,))


def test_hooks_for_saved_tensors_never_see_a_fake(mode):
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: None):
        mode.run(torch.sin, (mode.from_real(torch.ones(3, requires_grad=True)),))
        assert not packed
        torch.ones(3, requires_grad=True).sin()
    assert len(packed) == 1


def test_custom_op_runs_its_fake_implementation_only(mode):
    calls = []

    @torch.library.custom_op("tensors_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.repeat(2)

    x = symbolic(mode, torch.ones(3), "a")
    with pytest.raises(NeedsData):
        mode.run(torch.ops.tensors_tests.twice, (x,))
    twice.register_fake(lambda x: x.new_empty(2 * x.size(0)))
    result, effects = mode.run(torch.ops.tensors_tests.twice, (x,))
    assert str(expression_of(result.size(0))) == "2 * a" and effects.opaque and not calls
