"""Passes at each level, the diff that shows what they did, and the example."""

import gc
import operator
import pickle
import runpy
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import assert_same, check, of_kind

import minidynamo
from minidynamo import events, extend
from minidynamo.events.kernels import KernelGenerated

aten = torch.ops.aten
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_pass.py"


def replacing(target, build):
    """A pass that puts `build(graph, *args)` in the place of each call of `target`."""

    def replace_calls(module):
        for node in module.graph.find_nodes(op="call_function", target=target):
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(build(module.graph, *node.args))

    return replace_calls


def calling(function):
    return lambda graph, *args: graph.call_function(function, args)


def sin_to_tanh(kernel):
    for number in kernel.numbers_of("sin"):
        kernel.body[number] = replace(kernel.body[number], op="tanh")


TO_TANH = {
    "torch": replacing(torch.sin, calling(torch.tanh)),
    "aten": replacing(aten.sin.default, calling(aten.tanh.default)),
    "loops": sin_to_tanh,
}


def wave(x):
    return torch.sin(x) * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("level", TO_TANH)
def test_a_pass_changes_what_runs_and_the_diff_shows_it(level, dynamic):
    x, options = torch.randn(4, 5), {"backend": "numpy", "dynamic": dynamic}
    before = minidynamo.explain(wave, **options)(x)
    after = minidynamo.explain(wave, passes={level: TO_TANH[level]}, **options)(x)
    assert_same(after.result, x.tanh() * 2)
    diff = before.diff(after)
    levels = {"torch": ["torch", "aten"], "aten": ["aten"], "loops": []}[level]
    assert [(n.level, "sin" in n.op) for n in diff.removed_nodes] == [(x, True) for x in levels]
    assert [(n.level, "tanh" in n.op) for n in diff.added_nodes] == [(x, True) for x in levels]
    assert all(n.location.source == "return torch.sin(x) * 2" for n in diff.added_nodes)
    assert (diff.removed_kernels, diff.added_kernels) == ((*before.kernels,), (*after.kernels,))
    assert diff.bytes_before == diff.bytes_after == 2 * x.nbytes
    assert "+     v1: float32 = tanh(v0)" in str(diff)


def test_the_diff_of_equals_is_empty_and_that_of_swapped_operands_is_not():
    x, y = torch.randn(2, 3)
    first, second, swapped = (
        minidynamo.explain(f, backend="numpy")(x, y)
        for f in (
            lambda a, b: a.exp() * b - b,
            lambda p, q: p.exp() * q - q,
            lambda a, b: b - a.exp() * b,
        )
    )
    assert not first.diff(second) and "No node or kernel differs" in str(first.diff(second))
    assert [node.name for node in first.diff(swapped).added_nodes] == ["sub", "sub"]
    with pytest.raises(TypeError, match="takes an Explanation"):
        first.diff(3)


def test_the_diff_counts_the_bytes_of_what_is_left_to_aten():
    x = torch.randn(100)
    fused, unfused = (minidynamo.explain(wave, backend=name)(x) for name in ("numpy", "aten"))
    assert "Bytes moved: 1,600 -> 800 (-50%)" in str(unfused.diff(fused))


@pytest.mark.parametrize("level", ["aten", "loops"])
def test_passes_apply_to_backward_graphs(level):
    x = torch.randn(6, requires_grad=True)
    passes = {level: TO_TANH[level]}
    minidynamo.compile(lambda x: x.cos(), backend="numpy", passes=passes)(x).sum().backward()
    assert_same(x.grad, -x.detach().tanh())


def test_a_torch_pass_reaches_the_body_of_a_checkpoint():
    def f(x):
        return torch.utils.checkpoint.checkpoint(wave, x, use_reentrant=False)

    x = torch.randn(6, requires_grad=True)
    compiled = minidynamo.compile(f, backend="numpy", passes={"torch": TO_TANH["torch"]})
    assert_same(compiled(x), x.tanh() * 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_aten_pass_may_write_torch_calls_and_they_fuse(dynamic):
    def build(graph, x, dim, _):
        top = graph.call_function(
            operator.getitem, (graph.call_function(torch.max, (x, dim, True)), 0)
        )
        powers = graph.call_method("exp", (graph.call_function(operator.sub, (x, top)),))
        total = graph.call_function(torch.sum, (powers,), {"dim": dim, "keepdim": True})
        return graph.call_function(operator.truediv, (powers, total))

    passes = {"aten": replacing(aten._softmax.default, build)}
    record = check(
        lambda x: x.softmax(1), torch.randn(4, 9), backend="numpy", passes=passes, dynamic=dynamic
    )
    ops = {op for kernel in of_kind(record, KernelGenerated) for op in kernel.ops}
    assert "aten.exp.default" in ops and "aten._softmax.default" not in ops


def test_results_keep_their_strides_and_their_own_memory():
    x = torch.randn(3, 4).t()
    drop = replacing(aten.mul.Tensor, lambda graph, x, _: x)
    result = minidynamo.compile(lambda x: x * 1, backend="numpy", passes={"aten": drop})(x)
    assert result.data_ptr() != x.data_ptr() and torch.equal(result, x)
    packed = replacing(aten.mul.Tensor, lambda graph, x, _: graph.call_method("contiguous", (x,)))
    result = minidynamo.compile(lambda x: x * 1, backend="numpy", passes={"aten": packed})(x)
    assert result.stride() == x.stride() and torch.equal(result, x)


@pytest.mark.parametrize("level", ["torch", "aten"])
def test_a_pass_may_return_a_new_module(level):
    def f(x, y):
        y.add_(x.max(0).values)
        return torch.rand_like(x) + y

    passes = {level: lambda module: torch.fx.Transformer(module).transform()}
    check(f, torch.randn(3, 4), torch.randn(4), backend="numpy", passes=passes)


def test_rewrite_adds_statements():
    def double_by_adding(kernel):
        def rule(statement, new):
            if statement.op == "mul" and new.body[statement.operands[1]].detail == 2:
                return extend.Statement("add", statement.dtype, (statement.operands[0],) * 2)

        return extend.rewrite(kernel, rule)

    record = check(wave, torch.randn(9), backend="numpy", passes={"loops": double_by_adding})
    (kernel,) = of_kind(record, KernelGenerated)
    assert "add(v1, v1)" in kernel.loops and "2.0" not in kernel.loops


def test_passes_select_the_cache_entry_and_are_not_kept_alive():
    def f(x):
        return torch.sin(x)

    def mine(module):
        TO_TANH["aten"](module)

    x = torch.randn(3)
    with events.recording() as record:
        for _ in range(2):
            assert_same(minidynamo.compile(f, backend="numpy")(x), x.sin())
            assert_same(minidynamo.compile(f, backend="numpy", passes={"aten": mine})(x), x.tanh())
    assert len(of_kind(record, KernelGenerated)) == 2
    reference = weakref.ref(mine)
    del mine
    gc.collect()
    assert reference() is None


def test_a_pickled_function_keeps_its_passes():
    compiled = minidynamo.compile(torch.sin, backend="numpy", passes={"loops": sin_to_tanh})
    assert compiled._remake.keywords["passes"]["loops"] == (sin_to_tanh,)
    module = minidynamo.compile(torch.nn.ReLU(), passes={"aten": print}, check=True)
    options = pickle.loads(pickle.dumps(module))._remake.keywords
    assert options["passes"]["aten"] == (print,) and options["check"]


def clumsy(_):
    raise KeyError("oops")


@pytest.mark.parametrize("level", TO_TANH)
def test_an_error_in_a_pass_names_it_even_when_not_strict(level):
    compiled = minidynamo.compile(wave, backend="numpy", passes={level: clumsy})
    with minidynamo.config.patch(strict=False):
        with pytest.raises(minidynamo.ExtensionError, match=f"{level} pass clumsy.*oops") as caught:
            compiled(torch.randn(3))
    assert isinstance(caught.value.__cause__, KeyError)


def test_an_error_in_a_pass_on_a_backward_graph_reaches_the_user():
    def late(module):
        assert not any(node.meta.get("backward") for node in module.graph.nodes)

    result = minidynamo.compile(wave, passes={"aten": late})(torch.randn(3, requires_grad=True))
    with minidynamo.config.patch(strict=False):
        with pytest.raises(minidynamo.ExtensionError, match="pass late"):
            result.sum().backward()


def unknown_op(kernel):
    kernel.body[1] = replace(kernel.body[1], op="sine")


@pytest.mark.parametrize(
    "passes, message",
    [
        ({"torch": replacing(torch.sin, calling(torch.sum))}, "must still return"),
        ({"aten": replacing(aten.sin.default, calling(aten.sum.default))}, "must still return"),
        ({"aten": replacing(aten.sin.default, calling(aten.sin_.default))}, "writes in place"),
        ({"aten": replacing(aten.sin.default, calling(aten.mm.default))}, "replace_calls failed"),
        ({"aten": lambda module: True}, "must return a GraphModule or None"),
        ({"loops": unknown_op}, "unknown op 'sine'"),
        ({"loops": lambda kernel: kernel.blank()}, "store to the same buffers"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(passes, message):
    with pytest.raises(minidynamo.ExtensionError, match=message):
        minidynamo.compile(wave, backend="numpy", passes=passes)(torch.randn(3))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"passes": [clumsy]}, "must be a dict"),
        ({"passes": {"late": clumsy}}, "the levels are 'torch', 'forward', 'joint', 'aten'"),
        ({"passes": {"aten": ["cse"]}}, "must be callable"),
        ({"passes": {"loops": clumsy}, "backend": "aten"}, "never reaches the level 'loops'"),
        ({"passes": {"aten": clumsy}, "backend": "eager"}, "never reaches the level 'aten'"),
        ({"check": 1}, "check must be True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minidynamo.compile(wave, **options)


def test_the_example_changes_a_kernel_and_its_wrong_version_is_caught(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "- div = aten.div.Tensor(x, sqrt)" in printed
    assert "+ fused_mul_mean_add_rsqrt_0" in printed
    assert "the aten pass forgets_the_root disagrees with eager at the node div" in printed
    assert printed.rstrip().endswith("return x / torch.sqrt(mean_square + 1e-6) * weight")


def test_a_diff_leaves_out_statements_that_were_only_renumbered():
    x = torch.randn(8)
    before = minidynamo.explain(lambda x: x.sin().exp().tanh() - x, backend="numpy")(x)
    after = minidynamo.explain(lambda x: x - x.abs().sin().exp().tanh(), backend="numpy")(x)
    statements = str(before.diff(after)).partition("Kernels")[2]
    assert "= abs(" in statements and statements.count("= sub(") == 2
    assert "= exp(" not in statements and "= tanh(" not in statements
