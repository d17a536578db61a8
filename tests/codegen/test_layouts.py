"""The kernel suite, part 2: sizes, strides, views and concatenation."""

import pytest
import torch
import torch.nn.functional as F


@pytest.mark.needs("nn")
def test_a_lone_number_in_a_tensor_is_compared_and_combined(check):
    def function(x, limit):
        inside = limit.isfinite() & (limit.clamp(0, 6) < x)
        return inside, F.relu6(limit), (x * x[1, 2].clamp(max=limit)).sum(1)

    check(function, torch.randn(3, 5), torch.tensor(0.25))


def test_rows_longer_than_a_tile(check):
    check(lambda x, y: (x * y + 1).tanh(), torch.randn(3, 131075), torch.randn(3, 1), kernels=1)


def test_channels_last_results_keep_their_layout(check):
    image = torch.randn(2, 6, 5, 4).contiguous(memory_format=torch.channels_last)
    check(lambda x, bias: (x + bias[:, None, None]).relu(), image, torch.randn(6), kernels=1)


VIEWS = {
    "merge": lambda h: h.view(24, 10) * 2,
    "split": lambda h: h.view(4, 6, 2, 5) * 2,
    "heads": lambda h: h.view(4, 6, 2, 5).transpose(1, 2).reshape(8, 30) + 1,
    "chunk": lambda h: torch.mul(*h.chunk(2, -1)),
    "select": lambda h: h[2, :, -1].exp(),
    "strided": lambda h: h[1:, ::2, 3:9:3] - 1,
    "flip": lambda h: h.flip(0, 2).erf(),
    "reduce": lambda h: h.view(2, 12, 10).sum(1),
}
FLIP = pytest.param("flip", marks=pytest.mark.needs("codegen.formulas"))


@pytest.mark.parametrize("view", [FLIP if name == "flip" else name for name in VIEWS])
def test_loops_follow_views_of_computed_values(check, view):
    x, bias = torch.randn(4, 6, 10), torch.randn(6, 1)
    check(lambda x, bias: VIEWS[view](x * 3 + bias), x, bias, kernels=1)


@pytest.mark.parametrize(
    "view",
    [
        lambda h: h.view(-1)[7:100] * 2,
        lambda h: h.view(5, 48) + h.view(5, 48)[0],
        lambda h: h.unfold(2, 4, 3).mean(-1),
        lambda h: h[..., 1:] - h[..., :-1],
        lambda h: h.view(torch.int32) + 1,
        lambda h: h.diagonal(1, 1, 2).sin(),
    ],
)
def test_a_value_gets_memory_when_loops_cannot_follow_its_view(check, view):
    x, bias = torch.randint(9, (4, 6, 10)).float(), torch.randint(9, (6, 1)).float()
    check(lambda x, bias: view(x * 3 + bias), x, bias, kernels=2, unfused=None)


def test_returned_views_alias_as_in_eager(check):
    def function(x):
        doubled = x * 2
        return doubled, doubled.t(), x[1:], x * 1

    (x,) = check.copies([torch.randn(4, 5)])
    doubled, transposed, part, copy = check(function, x)(x)
    assert transposed.data_ptr() == doubled.data_ptr() and part.data_ptr() == x[1:].data_ptr()
    assert copy.data_ptr() != x.data_ptr()


def rotate_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotate_pairs(x, cos, sin):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[:, :4], sin[:, :4]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2) * 2


@pytest.mark.needs("codegen.formulas")
@pytest.mark.parametrize("rotate", [rotate_half, rotate_pairs])
def test_rotary_embedding_is_one_kernel(check, rotate):
    check(rotate, torch.randn(2, 3, 5, 8), torch.randn(5, 8), torch.randn(5, 8), kernels=1)


@pytest.mark.needs("codegen.formulas")
def test_pieces(check):
    def function(x, y):
        joined = torch.cat([x + 1, y, x[:, :0], x.long()], 1)
        return (
            joined * 2,
            joined.softmax(1),
            F.pad(x * 2, (1, 2, 3, 0), value=-1) + 1,
            x.slice_scatter(y * 2, 1, 1, 4),
            x.select_scatter(y[:, 0], 1, -1),
            torch.ops.aten.slice_backward(y, [4, 9], 1, -5, -2, 1),
            torch.ops.aten.select_backward(y, [2, 4, 3], 0, 1),
        )

    check(function, torch.randn(4, 5), torch.randn(4, 3))


@pytest.mark.needs("codegen.formulas")
def test_an_empty_result_reads_nothing(check):
    def function(x):
        return F.leaky_relu(x.expand(2, *x.shape)).any(0), x.flip(0) / 3

    check(function, torch.randn(4, 0, 8))
    check(lambda x, y: x * y, torch.empty_strided((2, 0, 2), (1, 0, 0)), torch.randn(2))
    if check.device == "cpu":  # On a GPU, ATen divides integers.
        check(lambda x, y: x // y, torch.ones(0, 2).long(), torch.zeros(2).long())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.uint8])
def test_negating_a_column_whose_stride_is_the_size_of_an_element(check, dtype):
    x = (torch.arange(9 * max(dtype.itemsize, 3)) ** 2).view(9, -1).to(dtype)
    check(lambda x: x[:, :2] + -x[:, 1:3], x, exact=True)
