"""One small program for each kind of fault that the sweep or the random programs have found."""

import pytest
import torch
import torch.nn.functional as F
from comparer import assert_same
from harness import collect, name_of, of_kind
from operators.observation import observe
from operators.programs import Input, Program

import minidynamo
from minidynamo import events
from minidynamo.events.lowering import GraphLowered, GraphNotLowered
from minidynamo.events.tracing import GraphBreak

LOWERED = []
lowered = collect(LOWERED)


@lowered
def windows_with_equal_strides(x, w):
    return x.unfold(1, 4, 1) + 1, x.unfold(1, 2, 1) + 1, (w.unfold(0, 4, 1) * 2).detach()


@lowered
def rows_written_into_a_factorys_result(x, w):
    out = torch.zeros(x.shape)
    alias = out.detach()
    for row in range(3):
        out[row] = x[row] * w
    return out, alias


@lowered
def pooling_a_transposed_signal(x, w):
    signal = (x[None] * 2).transpose(1, 2)
    pool = torch.nn.functional.max_pool1d
    return pool(signal.detach(), 2, 1), pool(signal * w[0], 2, 1)


@lowered
def complex_derivatives(x, w):
    pairs = torch.view_as_complex(x[:, :4].reshape(3, 2, 2).contiguous())
    return torch.view_as_real(pairs * torch.polar(w[:2].abs(), w[2:4])), torch.fft.hfft(pairs)


@lowered
def derivative_of_hardtanh_at_nan(x, w):
    """Whole vectors: for the elements after the last one, eager passes the gradient on."""
    return torch.nn.functional.hardtanh(w.repeat(64) + torch.nan)


def compare(function, backend, **options):
    def arguments():
        return [Input(shape, gradient="leaf").make()[0] for shape in ((3, 5), (5,))]

    with events.recording() as record:
        got = observe(minidynamo.compile(function, backend=backend, **options), arguments())
    want = observe(function, arguments())
    assert want["exception"] is None
    assert_same(got, want)
    return record


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", LOWERED, ids=name_of)
def test_is_lowered_and_matches(function, dynamic):
    record = compare(function, "numpy", fullgraph=True, dynamic=dynamic)
    assert of_kind(record, GraphLowered) and not of_kind(record, GraphNotLowered)


def test_a_conjugated_view_that_the_user_can_see_is_left_to_eager():
    def function(x, w):
        z = torch.complex(x, x).detach()
        view = z.conj()
        z.add_(1j)
        return view, view * 2

    assert of_kind(compare(function, "numpy"), GraphBreak)


def test_a_write_through_a_long_chain_of_views_is_not_lowered():
    def function(x, w):
        y = x.detach() * 2
        for _ in range(40):
            y = y.t().add_(1)
        return y

    assert "views of views" in of_kind(compare(function, "numpy"), GraphNotLowered)[0].reason


def test_a_derivative_that_checks_values_still_raises():
    def function(x, w):
        return torch.view_as_real(torch.linalg.eig(x[:, :3] - x[:, :3].t() + w[:3].diag())[1])

    with pytest.raises(RuntimeError, match="ill-defined"):
        x, w = (Input(shape, gradient="leaf").make()[0] for shape in ((3, 5), (5,)))
        minidynamo.compile(function, fullgraph=True)(x, w).sum().backward()
    assert of_kind(compare(function, "aten"), GraphNotLowered)


SHRUNKEN = {
    "a saved size that a view reads last": (
        [Input((3, 3, 3), gradient="history")],
        lambda x: (x @ x.mT).max(0)[0],
    ),
    "arithmetic on a mask of 255": ([Input((230, 8), "bool")], lambda m: (m + -1) * m * m),
    "a mask of 255 is counted": ([Input((64, 64), "bool")], lambda m: (m.sum(-1), m.sin())),
    "ties between a mask of 255 and a number": (
        [Input((1024,), gradient="leaf"), Input((1024,), "bool")],
        lambda x, m: torch.minimum(m, x),
    ),
    "the norm of one long constant row": (
        [Input((4099,), filling="constant rows")],
        lambda x: F.layer_norm(x, x.shape[-1:]),
    ),
    "the gradient of an extreme of rounded values": (
        [Input((67, 61), filling="distinct", gradient="leaf")],
        lambda x: F.gelu(x).amax(1),
    ),
    "a copy of a transposed temporary into its own memory": (
        [Input((3, 3, 3), layout="permuted", gradient="leaf"), Input((3, 3, 3), gradient="leaf")],
        lambda x, y: x * (y + torch.arange(y.size(-1))).transpose(0, 2).add_(1) + x,
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", ["auto", "numpy", pytest.param("c", marks=pytest.mark.slow)])
@pytest.mark.parametrize("inputs, function", SHRUNKEN.values(), ids=SHRUNKEN)
def test_a_shrunken_random_program(inputs, function, backend, dynamic):
    def run(function):
        return observe(function, *Program(inputs, (), ()).arguments())

    compiled = minidynamo.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    with events.recording() as record:
        got, want = run(compiled), run(function)
    assert want["exception"] is None
    assert_same(got, want)
    assert of_kind(record, GraphLowered) and not of_kind(record, GraphNotLowered)
