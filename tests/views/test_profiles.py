"""Profiles, and kernels in torch's profiler. No test here depends on how long anything takes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import minidynamo
from minidynamo.views.diagrams import roofline
from minidynamo.views.profiles import Measured


def layer(x, weight):
    product = x @ weight
    return (product * 2 + 1).sum()


PRODUCT_LINE = layer.__code__.co_firstlineno + 1


def profile_of(function, *args, backend="numpy", **options):
    return minidynamo.explain(function, backend=backend, **options)(*args).profile(*args)


def counts(profile):
    return {row.name: (row.bytes, row.flops) for row in profile.rows if row.bytes}


def kernels_heard(call):
    with torch.profiler.profile() as heard:
        result = call()
    return result, [each.name for each in heard.events() if each.name.startswith("fused")]


@pytest.mark.parametrize("backend", ["numpy", "c"])
def test_each_kernel_and_op_has_its_counts_and_line(backend):
    profile = profile_of(layer, torch.ones(8, 16), torch.ones(16, 4), backend=backend)
    assert counts(profile) == {
        "aten.mm": (4 * (128 + 64 + 32), 2 * 8 * 16 * 4),
        "fused_mul_add_sum_0": (4 * (32 + 1), 3 * 32),
    }
    lines = {row.is_kernel: row.location.line for row in profile.rows}
    assert lines == {False: PRODUCT_LINE, True: PRODUCT_LINE + 1}
    assert all(row.seconds > 0 for row in profile.rows) and profile.peak_bytes == 4 * (32 + 1)
    assert f"aten.mm  test_profiles.py:{PRODUCT_LINE}" in str(profile)


@pytest.mark.parametrize("calls_backward", [False, True])
def test_the_backward_pass_is_measured_once(calls_backward):
    def step(x, weight):
        loss = layer(x, weight)
        loss.backward()
        return loss

    weight = torch.ones(16, 4, requires_grad=True)
    profile = profile_of(step if calls_backward else layer, torch.ones(8, 16), weight)
    products = [row for row in profile.rows if row.name == "aten.mm"]
    found = sorted((row.is_backward, row.location.line, row.flops) for row in products)
    assert found == [(False, PRODUCT_LINE, 1024), (True, PRODUCT_LINE, 1024)]
    assert (weight.grad is not None) == calls_backward


def test_the_history_of_an_argument_is_left_to_the_caller():
    x = (leaf := torch.zeros(8, 16, requires_grad=True)).exp()
    assert any(row.is_backward for row in profile_of(layer, x, torch.ones(16, 4)).rows)
    x.sum().backward()
    assert leaf.grad.eq(1).all()


def test_a_lookup_reads_only_its_rows():
    profile = profile_of(F.embedding, torch.arange(3), torch.ones(1000, 4))
    assert counts(profile) == {"aten.embedding": (3 * 8 + 2 * 3 * 4 * 4, 0)}


def test_the_plot_clips_long_names_and_leaves_out_mere_copies(monkeypatch):
    monkeypatch.setattr(roofline, "limits", lambda *_: (2e10, 1e11))
    long = Measured("fused" + "_sin" * 12, True, False, None, 1e-4, 1000, 4000)
    source = roofline.roofline([long, long._replace(name="fill", flops=1)], "cpu").source
    assert "1. fused_sin" in source and "2. fill" not in source


def test_counts_are_for_the_sizes_of_the_profiled_call():
    story = minidynamo.explain(layer, backend="numpy", dynamic=True)
    inputs = torch.ones(8, 16), torch.ones(16, 4)
    profile = story(torch.ones(3, 5), torch.ones(5, 7)).profile(*inputs)
    assert counts(profile) == counts(profile_of(layer, *inputs))


def test_an_op_has_the_same_flops_in_a_kernel_and_in_aten():
    function, x = lambda x: F.gelu(x).softmax(1), torch.ones(4, 8)
    fused, apart = (profile_of(function, x, backend=name) for name in ("numpy", "auto"))
    assert [row.is_kernel for row in apart.rows] == [False, False]
    assert fused.flops == apart.flops > 0


def test_attention_is_counted_by_torchs_formula():
    q = torch.ones(2, 3, 8, 4)
    assert profile_of(F.scaled_dot_product_attention, q, q, q).flops == 2 * 2 * (2 * 3 * 8 * 8 * 4)


def test_turns_of_a_loop_add_up_and_uncompiled_ops_are_listed():
    product = minidynamo.disable(lambda x: x @ x)

    def function(x):
        for _ in range(3):
            x = product(x.sin())
        return x

    rows = {row.name: row for row in profile_of(function, torch.ones(4, 4)).rows}
    assert (rows["fused_sin_0"].bytes, rows["fused_sin_0"].flops) == (3 * 128, 3 * 16)
    assert (rows["aten::matmul"].bytes, rows["aten::matmul"].flops) == (None, 3 * 128)


def test_a_branch_is_counted_once():
    function = lambda x: torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x.sin(), (x,))
    assert set(counts(profile_of(function, torch.ones(4, 4)))) == {"aten.mm", "fused_sum_gt_0"}


def test_the_peak_is_not_the_sum():
    def function(x):
        for _ in range(6):
            x = x @ x
        return x

    assert profile_of(function, torch.eye(10)).peak_bytes == 2 * 400


def test_a_diff_compares_profiles():
    x, weight = torch.ones(8, 16), torch.ones(16, 4)
    before = minidynamo.explain(layer, backend="numpy")(x, weight)
    after = minidynamo.explain(layer, backend="numpy")(x[:4], weight)
    before.profile(x, weight)
    assert "FLOPs" not in str(before.diff(after))
    after.profile(x[:4], weight)
    text = str(before.diff(after))
    assert "FLOPs: 1,120 -> 560 (-50%)" in text and "Peak bytes: 132 -> 68" in text
    assert f"test_profiles.py:{PRODUCT_LINE}: " in text.partition("by source line")[2]


@pytest.mark.parametrize("function", [layer, lambda x, weight: x.t()])
def test_the_plot(function, monkeypatch, tmp_path):
    monkeypatch.setattr(roofline, "limits", lambda *_: (2e10, 1e11))
    plot = profile_of(function, torch.ones(8, 16), torch.ones(16, 4)).plot()
    for _ in range(2):
        plot.save(tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text("utf-8")
    assert "20 GB/s" in picture and ("aten.mm" in picture) == (function is layer)


@pytest.mark.slow
def test_the_limits_are_measured():
    assert min(roofline.limits("cpu", torch.get_num_threads())) > 0


@pytest.mark.parametrize("backend", ["numpy", "c"])
def test_torchs_profiler_sees_the_kernels_that_run_without_it(backend):
    function = lambda profiler, labelled: (profiler.sin() @ labelled).tanh().sum()
    x = torch.randn(4, 4, requires_grad=True)
    story = minidynamo.explain(function, backend=backend)(x, x * 1)
    call = lambda: torch.autograd.grad(story.compiled(x, x * 1), x)
    expected, before = call(), minidynamo.stats()
    result, names = kernels_heard(call)
    assert sorted(names) == sorted(kernel.name for kernel in story.kernels) and len(names) > 2
    assert torch.equal(*result, *expected) and minidynamo.stats() == before


def test_it_sees_those_of_numpy_programs():
    function, x = lambda x: np.exp(x * 2).sum(0), np.ones((9, 9))
    compiled = minidynamo.compile(function, backend="numpy")
    result, names = kernels_heard(lambda: compiled(x))
    assert names == ["fused_mul_exp_sum_0"] and np.allclose(result, function(x))


def test_an_error_under_the_profiler_is_eagers():
    compiled = minidynamo.compile(lambda x, at: (x * 2)[at], backend="numpy")
    with torch.profiler.profile(), pytest.raises(IndexError, match="out of bounds"):
        compiled(torch.ones(3), torch.tensor([7]))
