"""Switches, guards, rules, primitives, handlers and backends, all from outside the package."""

import operator
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from harness import assert_same, check, of_kind

import minidynamo
from minidynamo import config, events, extend
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated
from minidynamo.events.lowering import GraphLowered

aten = torch.ops.aten


@pytest.fixture
def scratch():
    with extend.temporarily():
        yield


def explained(function, *args, backend="numpy", **switches):
    with config.patch(**switches):
        explanation = minidynamo.explain(function, backend=backend)(*args)
    assert_same(explanation.result, function(*args))
    return explanation


def nodes_of(kernels):
    return [kernel.nodes for kernel in kernels]


def reasons(explanation):
    return [str(failure) for each in explanation.recompiles for failure in each.failures]


# Switches


def helper(x):
    return x.sin() + x.sin()


def layer(x):
    return helper(x).softmax(-1) * 2


def test_without_fusion_each_op_is_a_kernel():
    x = torch.randn(4, 8)
    fused, apart = explained(layer, x), explained(layer, x, fusion=False)
    assert nodes_of(fused.kernels) == [("sin", "add", "_softmax", "mul")]
    assert nodes_of(apart.kernels) == [("sin",), ("add",), ("_softmax",), ("mul",)]
    assert (fused.diff(apart).bytes_before, fused.diff(apart).bytes_after) == (256, 1024)


def test_without_cse_a_kernel_repeats_itself():
    x = torch.randn(4)
    counts = [explained(helper, x, cse=on).kernels[0].loops.count("sin(") for on in (True, False)]
    assert counts == [1, 2]


def test_without_recomputation_more_is_saved():
    x = torch.randn(64, requires_grad=True)
    saved = [
        explained(lambda x: x.cos().cos().cos(), x, recomputation=on).saved_bytes
        for on in (True, False)
    ]
    assert saved == [0, 2 * x.nbytes]


def test_without_inlining_each_function_is_a_frame():
    explanation = explained(layer, torch.randn(4, 8), inlining=False)
    assert explanation.graph_count == 2
    assert [each.reason for each in explanation.break_reasons] == ["helper() is not inlined"]
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.ReLU())
    assert explained(module, torch.randn(3), inlining=False).graph_break_count == 0


def test_a_switch_recompiles_says_why_and_finds_the_old_entry_again():
    x = torch.randn(4, 8)
    explanation = explained(layer, x)
    for _ in range(2):
        with config.patch(fusion=False):
            explanation.again(x)
        explanation.again(x)
    assert explanation.graph_count == 2
    assert reasons(explanation) == ["config.fusion was True, is now False"]


def test_each_setting_of_the_switches_has_its_own_recompile_limit():
    compiled, asked = minidynamo.compile(helper, backend="numpy"), set()
    for number in range(config.recompile_limit + 2):
        with config.patch(fusion_policy=lambda a, b, number=number: not asked.add(number)):
            compiled(torch.ones(2))
    assert len(asked) == config.recompile_limit + 2


def test_a_switch_that_compiled_code_throws_takes_effect():
    def f(x):
        with config.patch(fusion=False):
            return helper(x)

    explanation = explained(f, torch.randn(3))
    assert nodes_of(explanation.kernels) == [("sin",), ("add",)] and config.fusion


@pytest.mark.parametrize("fusion, kernels", [(True, 1), (False, 3)])
def test_a_late_backward_has_the_switches_of_its_forward(fusion, kernels):
    x = torch.randn(5, requires_grad=True)
    with config.patch(fusion=fusion):
        result = minidynamo.compile(lambda x: x.cos(), backend="numpy")(x).sum()
    with config.patch(fusion=not fusion), events.recording() as record:
        result.backward()
    assert len(of_kind(record, KernelGenerated)) == kernels
    assert_same(x.grad, -x.detach().sin())


def test_a_fusion_policy_decides_and_gives_its_reason():
    def no_reductions(first, second):
        return "it has a reduction" if first.reduced or second.reduced else True

    x = torch.randn(4, 8)
    kernels = explained(layer, x, fusion_policy=no_reductions).kernels
    assert nodes_of(kernels) == [("sin", "add"), ("_softmax",), ("mul",)]
    assert [each.reason for each in kernels[0].refusals] == ["it has a reduction"]
    assert len(explained(layer, x, fusion_policy=extend.default_fusion_policy).kernels) == 1
    with pytest.raises(minidynamo.ExtensionError, match="policy <lambda>.*True, False or a reason"):
        explained(layer, x, fusion_policy=lambda first, second: None)
    with pytest.raises(ValueError, match="a function or None"):
        config.fusion_policy = "greedy"


# Guards


def is_positive(x):
    return bool((x > 0).all())


def test_a_guard_on_data_replaces_a_break():
    def f(x):
        return x.log() if minidynamo.guard(is_positive, x) else x * 0

    x = torch.rand(4) + 1
    explanation = minidynamo.explain(f, fullgraph=True)(x)
    for argument in (-x, x + 1, -x):
        assert_same(explanation.again(argument).result, f(argument))
    assert explanation.graph_count == 2
    assert "is_positive(x) is True" in [guard.expression for guard in explanation.guards]
    assert reasons(explanation) == ["is_positive(x) was True, is now False"]


class Dial:
    level = 1

    def read(self):
        return self.level, "high"


DIAL = Dial()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * minidynamo.guard(lambda: DIAL.level),
        lambda x: x * minidynamo.guard(DIAL.read)[0],
        lambda x: x * minidynamo.guard(getattr, DIAL, "level"),
    ],
)
def test_kinds_of_guard(function, monkeypatch):
    x = torch.ones(2)
    explanation = minidynamo.explain(function, fullgraph=True)(x)
    for level in (2, 1, 2):
        monkeypatch.setattr(DIAL, "level", level)
        assert explanation.again(x).result.tolist() == [level] * 2
    assert explanation.graph_count == 2


def after_a_write(x):
    x.neg_()
    return x + minidynamo.guard(is_positive, x)


def of_a_result(x):
    return x + minidynamo.guard(is_positive, x - 5)


def gives_a_list(x):
    return x + minidynamo.guard(torch.Tensor.tolist, x)[0]


@pytest.mark.parametrize("function", [after_a_write, of_a_result, gives_a_list])
def test_a_guard_that_cannot_run_before_the_call_breaks_the_graph(function):
    check(function, torch.ones(3), graphs=None, breaks=None, calls=3)


def test_a_function_runs_again_only_when_its_dependency_changes(tmp_path):
    path, runs = tmp_path / "scale", []
    path.write_text("2")

    @minidynamo.depends_on(lambda: os.path.getsize(path))
    def scale(power):
        runs.append(power)
        return float(path.read_text()) ** power

    x = torch.ones(1)
    explanation = minidynamo.explain(lambda x: x * scale(2), fullgraph=True)(x).again(x)
    assert (explanation.result.item(), runs) == (4, [2])
    path.write_text("10")
    assert (explanation.again(x).again(x).result.item(), runs) == (100, [2, 2])
    assert reasons(explanation) == ["dependency_of_scale() was 1, is now 2"]
    assert scale(1) == 10


def test_a_method_depends_on_its_object():
    class Table:
        def __init__(self, size):
            self.size = size

        @minidynamo.depends_on()
        def total(self):
            return int(np.arange(self.size).sum())

    compiled = minidynamo.compile(lambda x, table: x + table.total(), fullgraph=True)
    tables = Table(3), Table(4)
    assert [compiled(torch.zeros(()), table).item() for table in tables] == [3, 6]


# Ops


@torch.library.custom_op("extending::cube_root", mutates_args=())
def cube_root(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return torch.from_numpy(np.cbrt(x.detach().numpy())) * scale


cube_root.register_fake(lambda x, scale=1.0: torch.empty_like(x))


def rooted(x):
    cbrt = x + 1
    return torch.ops.extending.cube_root(cbrt, 3.0) * 2


@pytest.mark.parametrize(
    "backend, spelling",
    [
        ("numpy", {"numpy": "np.cbrt"}),
        ("numpy", {"numpy": np.cbrt}),
        ("numpy", {"numpy": lambda x, out: np.cbrt(x, out=out)}),
        ("auto", {"numpy": "np.cbrt"}),
        ("c", {"c": "cbrt{f}({0})"}),
    ],
)
def test_a_custom_op_fuses_through_a_new_primitive(scratch, backend, spelling):
    cbrt = extend.primitive("cbrt", **spelling)
    extend.elementwise(cube_root)(lambda x, scale=1.0: cbrt(x) * scale)
    x = torch.randn(2**22 if backend == "auto" else 2**18)
    record = check(rooted, x, backend=backend, calls=1)
    assert nodes_of(of_kind(record, KernelGenerated)) == [("add", "cube_root", "mul")]


@pytest.mark.parametrize(
    "target, spelling",
    [("c", "cbrt(({0}"), ("c", "hypot({0}, {1})"), ("numpy", "np.hypot"), ("numpy", divmod)],
)
def test_a_wrong_spelling_is_blamed_on_the_primitive(scratch, target, spelling):
    root = extend.primitive("my_root", **{target: spelling})
    extend.elementwise(cube_root)(lambda x, scale=1.0: root(x))
    with pytest.raises(minidynamo.ExtensionError, match="my_root"):
        minidynamo.compile(rooted, backend=target)(torch.randn(5))


def test_the_object_that_custom_op_returns_can_be_called(scratch):
    extend.elementwise(cube_root)(lambda x: extend.primitive("cbrt", numpy="np.cbrt")(x))
    record = check(lambda x: cube_root(x) + 1, torch.randn(5), backend="numpy")
    assert nodes_of(of_kind(record, KernelGenerated)) == [("cube_root", "add")]


def test_a_target_without_a_spelling_leaves_the_op_to_aten(scratch):
    cbrt = extend.primitive("cbrt", c="cbrt{f}({0})")
    extend.elementwise(cube_root)(lambda x, scale: cbrt(x) * scale)
    (wrapper,) = of_kind(check(rooted, torch.randn(5), backend="numpy"), WrapperGenerated)
    assert [each.reason for each in wrapper.unfused] == [
        "the primitive cbrt has no spelling in numpy"
    ]


def test_a_rule_for_an_aten_op_and_its_removal():
    def f(x, y):
        return torch.dot(x + 1, y)

    x, y = torch.randn(2, 50)
    with extend.temporarily():

        @extend.decomposes(aten.dot.default)
        def dot(out, x, y):
            if out.dtype != torch.float32:
                raise extend.Unsupported("only float32")
            return extend.squeeze(extend.reduce("sum", x * y, [0]), [0])

        assert nodes_of(explained(f, x, y).kernels) == [("add", "dot")]
        assert nodes_of(explained(f, x.double(), y.double()).kernels) == [("add",)]
        extend.decomposes(aten.dot.default)(lambda out, x: x)
        with pytest.raises(minidynamo.ExtensionError, match="the rule <lambda> failed: TypeError"):
            explained(f, x, y)
        extend.decomposes(aten.dot.default)(lambda out, x, y: x * y)
        with pytest.raises(minidynamo.ExtensionError, match=r"has the shape \[50\]"):
            explained(f, x, y)
    explained(f, x, y)


@pytest.mark.parametrize(
    "register, message",
    [
        (lambda: extend.elementwise(torch.sin), "one overload"),
        (lambda: extend.primitive("exp", numpy="np.exp"), "built-in"),
        (lambda: extend.primitive("a b"), "identifier"),
        (lambda: extend.primitive("root", numpy="np.root"), "such as 'np.cbrt'"),
        (lambda: extend.primitive("root", c="root({x})"), "bad placeholder"),
        (lambda: extend.opcode("ADD"), "unknown instruction 'ADD'; they are .*LOAD_ATTR"),
        (lambda: minidynamo.depends_on("MODE"), "takes functions"),
        (lambda: minidynamo.get_backend("fast"), "unknown backend"),
    ],
)
def test_bad_registrations(register, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register()


def test_an_opcode_handler(scratch):
    seen = []

    @extend.opcode("LOAD_ATTR")
    def load_attr(frame, name):
        seen.append(name)
        if name == "mT":
            raise extend.Unsupported("no transposes")
        frame.push(extend.call(frame, getattr, frame.pop(), extend.Constant(name)))

    check(lambda x: x.exp(), torch.ones(2))
    assert seen == ["exp"]
    check(lambda x: x.exp().mT, torch.ones(2, 2), breaks=1)
    extend.opcode("LOAD_ATTR")(lambda frame, name: operator.neg(name))
    with pytest.raises(minidynamo.ExtensionError, match="the handler <lambda>"):
        check(lambda x: x.exp(), torch.ones(2))


# Backends


def test_a_backend_can_delegate_or_take_aten_graphs():
    def delegates(graph, example_inputs):
        return minidynamo.get_backend("numpy", check=True)(graph, example_inputs)

    def lowers(graph, example_inputs):
        return extend.lower(graph, example_inputs, lambda aten_graph: aten_graph.forward)

    assert of_kind(check(layer, torch.randn(3, 4), backend=delegates), KernelGenerated)
    assert of_kind(check(layer, torch.randn(3, 4), backend=lowers), GraphLowered)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["numpy", "c"])
@pytest.mark.parametrize("dynamic", [False, None, True])
def test_a_target_is_a_backend_of_the_real_torch_compile(target, dynamic):
    nn = torch.nn
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Flatten(0))
    compiled = torch.compile(model, backend=minidynamo.get_backend(target), dynamic=dynamic)
    counts = []
    for rows in (3, 5, 7):
        x = torch.randn(rows, 8)
        with events.recording() as record:
            with torch.no_grad():
                assert_same(compiled(x), model(x))
            losses = [each(x).square().sum() for each in (compiled, model)]
            assert_same(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))
        counts.append(len(of_kind(record, KernelGenerated)) >= 3)
    assert counts == [True, not dynamic, dynamic is False]


@pytest.mark.slow
def test_the_real_torch_compile_knows_our_names_and_passes_options_on():
    graphs, x = [], torch.randn(3, 4)
    options = {"passes": {"aten": graphs.append}, "check": True}
    assert_same(torch.compile(layer, backend="minidynamo_numpy", options=options)(x), layer(x))
    assert len(graphs) == 1


@pytest.mark.slow
def test_importing_loads_only_what_compiling_needs():
    program = """if True:
        import sys, torch, minidynamo
        minidynamo.compile(lambda x: x.exp() + 1, backend="numpy")(torch.ones(3))
        heavy = "graphviz", "minidynamo.views", "torch._dynamo", "triton"
        heavy += tuple(f"minidynamo.{x}" for x in ("research", "interop", "codegen.triton"))
        heavy += ("minidynamo.codegen.c.",)
        loaded = [name for name in sys.modules if name.startswith(heavy)]
        assert loaded == ["minidynamo.views", "minidynamo.views.labels"]  # For torch.profiler.
        assert all(getattr(minidynamo, name) for name in minidynamo.__all__)
        assert "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("spelling", ["cbrt", "np.pi", "np.absent", 3])
def test_a_numpy_spelling_must_be_a_function(scratch, spelling):
    with pytest.raises(ValueError, match="numpy must be a function"):
        extend.primitive("root", numpy=spelling)
