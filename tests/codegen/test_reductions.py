"""The kernel suite, part 3: reductions, and the kernels that make several passes over a row."""

import math

import pytest
import torch
import torch.nn.functional as F

aten = torch.ops.aten


def whole(*shape):
    """Small whole numbers, on which the order of a sum does not matter."""
    return torch.randint(-8, 9, shape).float()


@pytest.mark.parametrize(
    "shape, dims",
    [
        ((3, 1, 1), (1, 2)),
        ((), 0),
        ((3, 9001), 1),
        ((70, 150), 0),
    ],
    ids=str,
)
def test_axes(check, shape, dims):
    def function(x):
        y = x * 2
        return y, y.sum(dims), y.mean(dims, keepdim=True) + 1, y.amax(dims), (y + 1).amin(dims)

    check(function, whole(*shape))


@pytest.mark.parametrize(
    "shape, dims",
    [((300007,), 0), ((2, 140001), 1), ((701, 515), 0), ((70001, 3), 0), ((43, 3, 3301), (0, 2))],
    ids=str,
)
def test_axes_that_threads_share(check, shape, dims):
    test_axes(check, shape, dims)


@pytest.mark.needs("codegen.formulas")
@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
    + [torch.float16, torch.bfloat16, torch.float64],
    ids=str,
)
def test_dtypes(check, dtype):
    def function(x):
        folds = x.sum(1), x.amax(1), x.amin(1), x[:, :3].prod(1), x.any(1), x.all(1), x.max()
        return *folds, x.sum(0, dtype=torch.float32), x.sum(1, dtype=dtype)

    unfused = ["prod"] if dtype in (torch.float16, torch.bfloat16) else []
    check(function, (whole(6, 37) * 9).to(torch.int64).to(dtype), unfused=unfused)


@pytest.mark.needs("codegen.formulas")
def test_nan_and_infinity(check):
    x = torch.randn(6, 45)
    x[0, 44], x[1, 0], x[2, 3], x[3], x[4, 7], x[4, 30] = (
        *(math.nan, math.inf, -math.inf, -math.inf, math.nan, math.nan),
    )

    def function(x):
        rows = x.sum(1), x.amax(1), x.amin(1), x.argmax(1), x.argmin(1), x.logsumexp(1)
        safe = aten._safe_softmax(x, 1)
        return *rows, x.amax(0), x.max(), x.softmax(1), x.log_softmax(1), safe, *x.max(1)

    check(function, x)


def test_the_first_extreme_wins_in_logical_order(check):
    check(lambda x: (x.t().argmax(), x.argmin(), x.argmax(0), *x.min(1, True)), whole(40, 30))


def test_a_reduction_of_a_broadcast_counts_every_copy(check):
    check(lambda x: (x.expand(4, 50).sum(1), torch.ones_like(x).sum()), whole(4, 1))


def test_a_reduction_over_nothing_is_left_to_aten(check):
    check(lambda x: x.sum(1) + 1, torch.randn(3, 0), unfused=["sum"])


@pytest.mark.parametrize("shape, dim", [((2**20,), 0), ((2**18, 2), 0), ((8, 2**16), 1)], ids=str)
def test_long_sums_stay_accurate(check, shape, dim):
    check(lambda x: (x * 1).sum(dim), torch.full(shape, 0.1))


@pytest.mark.needs("codegen.formulas")
def test_variance(check):
    def function(x):
        moments = *torch.var_mean(x, 1), *torch.std_mean(x, 0, correction=0, keepdim=True)
        return *moments, x.std(), (x * 1e25).std(1), (x + 1e4).var(1)

    check(function, whole(7, 33), slack=5)


@pytest.mark.needs("codegen.formulas")
def test_norms(check):
    def function(x):
        return [x.norm(order, 1) for order in (1, 2, math.inf)], x.norm(), F.normalize(x)

    check(function, torch.randn(7, 33))


def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def softmax_by_hand(x, weight):
    shifted = (x * weight - (x * weight).amax(-1, keepdim=True)).exp()
    return shifted / shifted.sum(-1, keepdim=True)


ROW_KERNELS = [
    rms_norm,
    softmax_by_hand,
    lambda x, weight: F.softmax(x * 0.5 + weight, -1),
    lambda x, weight: F.softmax(x * weight, 1),
    lambda x, weight: F.layer_norm(x + 1, x.shape[-1:], weight, weight).relu(),
]


@pytest.mark.needs("nn")
@pytest.mark.parametrize("length", [33, 5000])
@pytest.mark.parametrize("function", ROW_KERNELS)
def test_several_passes_are_one_kernel(check, function, length):
    check(function, torch.randn(2, 3, length), torch.randn(length), kernels=1)


def test_normalization_layers(check):
    def function(x, weight, bias):
        return (
            aten.native_layer_norm(x, [5, 4], None, None, 1e-5),
            aten.native_group_norm(x, weight, bias, 3, 6, 20, 2, 1e-5),
            F.batch_norm(x, bias, weight.abs(), weight, bias),
            F.layer_norm(x.bfloat16(), [4]),
        )

    tensors = torch.randn(3, 6, 5, 4), torch.randn(6), torch.randn(6)
    check(function, *tensors, unfused=None)


@pytest.mark.needs("nn")
def test_derivatives_of_row_ops(check):
    def function(grad, x, weight):
        _, mean, scale = aten.native_layer_norm(x, [19], weight, weight, 1e-5)
        return (
            aten.native_layer_norm_backward(grad, x, [19], mean, scale, weight, weight, [True] * 3),
            aten._softmax_backward_data(grad, x, 2, x.dtype),
            aten._log_softmax_backward_data(grad, x, 1, x.dtype),
        )

    check(function, torch.randn(3, 5, 19), torch.randn(3, 5, 19), torch.randn(19))


@pytest.mark.needs("nn")
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_losses(check, reduction):
    def function(x, y, classes):
        code = ["none", "mean", "sum"].index(reduction)
        grad, count = (y[:, 0], y[0, 0]) if reduction == "none" else (y[0, 0], y[0, 1])
        losses = F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss
        return (
            [loss(x, y, reduction=reduction) for loss in losses],
            F.binary_cross_entropy_with_logits(x, y, y, pos_weight=y[0], reduction=reduction),
            F.cross_entropy(x, classes, reduction=reduction),
            aten.nll_loss_backward(grad, x, classes, None, code, -100, count),
            aten.mse_loss_backward(y if code == 0 else grad, x, y, code),
        )

    check(function, torch.randn(5, 11) * 2, torch.rand(5, 11), torch.tensor([3, 0, -100, 10, 3]))


@pytest.mark.needs("nn")
def test_a_class_out_of_range_raises(check):
    if check.device != "cpu":
        pytest.skip("a GPU asserts instead")
    compiled = check(F.cross_entropy, torch.randn(2, 4), torch.tensor([0, 3]))
    with pytest.raises(IndexError, match="Target 4 is out of bounds"):
        compiled(torch.randn(2, 4), torch.tensor([0, 4]))


def test_a_shared_reduction_ends_before_its_result_is_used(check):
    compiled = check(lambda x: x - x.mean(), whole(200000), kernels=2)
    assert "shared among threads" in compiled.kernels[0].refusals[0].reason


def test_a_kernel_whose_reductions_are_all_unread_reduces_nothing(check):
    """The sum joins the loop of `x + 1` before it turns out that only its shape is used."""
    compiled = check(lambda x: (x + 1, torch.ones_like(x.sum())), whole(70001), exact=True)
    assert not any("# reduced" in kernel.loops for kernel in compiled.kernels)


def test_a_store_for_each_row_outlasts_an_unread_reduction(check):
    def function(x, y):
        z = x + y[:, None]
        return z, torch.ones_like(z.sum(1)), y * 2

    compiled = check(function, whole(3, 70001), whole(3), exact=True)
    (rows,) = [kernel for kernel in compiled.kernels if "# reduced" in kernel.loops]
    assert "mul(" in rows.loops and "sum(" not in rows.loops
