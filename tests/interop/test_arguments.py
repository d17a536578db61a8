"""The arguments of torch.compile, and the attributes and checkpoints of its modules."""

import copy
import inspect
import pickle
import shutil

import pytest
import torch
from harness import Graphs, assert_same, check, of_kind
from torch import nn

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphLowered
from minidynamo.interop import arguments

X = torch.rand(4, 3)


def function(x):
    return (x * 2 + 1).relu()


def model():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()


def test_each_default_of_torch_compile_is_accepted():
    defaults = {
        name: each.default for name, each in inspect.signature(torch.compile).parameters.items()
    }
    assert_same(minidynamo.compile(**defaults | {"model": function})(X), function(X))
    assert minidynamo.stats().graphs == 1


@pytest.mark.parametrize(
    "given",
    [
        {"backend": "inductor"},
        {"backend": "minidynamo"},
        {"mode": "default"},
        {"mode": "reduce-overhead", "backend": "inductor"},
        {"options": {}},
        {"options": {"triton.cudagraphs": False, "fallback-random": True}},
        {"disable": False, "name": "region"},
    ],
    ids=str,
)
def test_these_mean_the_default_and_share_its_code(given):
    minidynamo.compile(function)(X)
    assert_same(minidynamo.compile(**given)(function)(X), function(X))
    assert minidynamo.stats().graphs == 1


@pytest.mark.needs("codegen.c")
@pytest.mark.skipif(not shutil.which("cc") or torch.cuda.is_available(), reason="C is not chosen")
@pytest.mark.parametrize("given", [{"mode": "max-autotune"}, {"options": {"max_autotune": True}}])
def test_max_autotune_is_c_unless_a_backend_is_named(given):
    for backend, language in (("inductor", "c"), ("numpy", "numpy")):
        (kernel,) = of_kind(check(function, X, backend=backend, **given), KernelGenerated)
        assert kernel.target == language


def test_max_autotune_is_the_default_without_a_c_compiler(monkeypatch):
    def refuse(target):
        if target == "c":
            raise minidynamo.BackendUnavailableError

    monkeypatch.setattr(minidynamo.backends, "check_available", refuse)
    assert arguments.backend_for_mode("max-autotune") == "auto"


@pytest.mark.parametrize(
    "given, is_lowered",
    [
        ({"backend": "aot_eager"}, True),
        ({"backend": "auto", "mode": "lite"}, True),
        ({"backend": "eager_debug"}, False),
    ],
)
def test_debugging_backends_stop_at_their_stage(given, is_lowered):
    record = check(function, torch.rand(1 << 18), **given)
    assert bool(of_kind(record, GraphLowered)) == is_lowered
    assert not of_kind(record, KernelGenerated)


def test_disable_gives_back_what_it_was_given():
    module = model()
    assert minidynamo.compile(module, disable=True) is module
    assert minidynamo.compile(disable=True, mode="lite")(function) is function


def test_a_backend_of_the_users_is_handed_mode_and_options():
    seen = []

    def backend(graph, inputs, **given):
        seen.append(given)
        return graph.forward

    for given in ({"mode": "mine"}, {"options": {"level": 3}}, {"mode": "default"}):
        minidynamo.compile(function, backend=backend, **given)(X)
    assert seen == [{"mode": "mine"}, {"options": {"level": 3}}, {}]


def test_a_backend_that_was_registered_with_dynamo(monkeypatch):
    from torch._dynamo.backends import registry

    for table in ("_BACKENDS", "_COMPILER_FNS"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    graphs = Graphs()
    torch._dynamo.register_backend(lambda *given: graphs(*given), name="registered_there")
    check(function, X, backend="registered_there")
    assert len(graphs) == 1


def test_a_recompile_limit_of_its_own():
    limited = minidynamo.compile(function, dynamic=False, recompile_limit=2)
    with pytest.warns(minidynamo.RecompileLimitWarning, match=r"\(2\)"):
        for size in range(2, 6):
            limited(torch.ones(size))
    for size in range(2, 6):
        minidynamo.compile(function, dynamic=False)(torch.ones(size))
    assert (minidynamo.stats().graphs, minidynamo.config.recompile_limit) == (6, 8)


def test_isolated_recompiles_share_nothing():
    for _ in range(2):
        minidynamo.compile(function, isolate_recompiles=True)(X)
    assert minidynamo.stats().graphs == 2


@pytest.mark.parametrize(
    "given, error, message",
    [
        ({"mode": "fast"}, ValueError, "unknown mode 'fast'.*'reduce-overhead'"),
        ({"options": {"max_fusion_size": 3}}, ValueError, "'max_fusion_size' has no counterpart"),
        ({"options": {"triton.cudagraphs": True}}, ValueError, "cudagraphs.*no counterpart"),
        ({"options": ["max_autotune"]}, TypeError, "must be a dict"),
        ({"mode": "lite", "options": {}}, ValueError, "not both"),
        ({"recompile_limit": 0}, ValueError, "positive int"),
        ({"shapes_spec": {}}, ValueError, "mark_dynamic"),
        ({"backend": "cudagraphs"}, ValueError, "unknown backend 'cudagraphs'"),
        ({"mode": "lite", "speed": 1}, TypeError, "unknown option 'speed'"),
    ],
)
def test_what_has_no_meaning_is_an_error(given, error, message):
    with pytest.raises(error, match=message):
        minidynamo.compile(**given)


@pytest.mark.needs("views", "research")
def test_explain_and_passes_take_them_too():
    seen = []
    options = {"passes": {"aten": seen.append}}
    assert len(minidynamo.explain(function, backend="inductor", mode="lite")(X).graphs) == 1
    minidynamo.compile(function, options=options)(X)
    assert len(seen) == 1


@pytest.mark.slow
@pytest.mark.parametrize("given", [{"mode": "reduce-overhead"}, {"options": {"check": True}}])
def test_torch_compile_hands_them_to_our_backend(given):
    torch.compiler.reset()
    with events.recording() as record:
        result = torch.compile(function, backend="minidynamo_numpy", **given)(X)
    assert_same(result, function(X))
    assert len(of_kind(record, KernelGenerated)) == 1


@pytest.mark.slow
@pytest.mark.needs("autograd")
def test_torch_compile_does_not_trace_our_backward_pass():
    def step(x):
        x.sin().sum().backward()

    torch.compiler.reset()
    x = torch.ones(3, requires_grad=True)
    with events.recording() as record:
        torch.compile(step, backend="minidynamo_numpy")(x)
    assert_same(x.grad, torch.ones(3).cos())
    assert len(of_kind(record, KernelGenerated)) == 2


@pytest.mark.needs("nn")
@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_them(copy_of):
    module = model().requires_grad_(False)
    compiled = copy_of(minidynamo.compile(module, mode="lite", recompile_limit=1))
    assert_same(compiled(X), module(X))
    with pytest.warns(minidynamo.RecompileLimitWarning):
        compiled(X[:2])
    assert (minidynamo.stats().graphs, minidynamo.stats().kernels) == (1, 0)


@pytest.mark.needs("nn")
def test_orig_mod_is_the_original():
    module = model()
    compiled = minidynamo.compile(module)
    assert compiled._orig_mod is module and not hasattr(module, "_orig_mod")
    with torch.no_grad():
        check(lambda m, x: m._orig_mod(x), compiled, X, calls=1)


@pytest.mark.needs("nn")
@pytest.mark.parametrize("is_child", [False, True])
@pytest.mark.parametrize("has_prefix", [False, True])
def test_a_checkpoint_loads_with_or_without_the_prefix(is_child, has_prefix):
    def placed(module):
        return nn.ModuleDict({"child": module}) if is_child else module

    saved, loaded = model(), model()
    state = placed(nn.ModuleDict({"_orig_mod": saved}) if has_prefix else saved).state_dict()
    keys, target = list(state), placed(minidynamo.compile(loaded))
    target.load_state_dict(state)
    target.load_state_dict(state_dict=state, strict=True)
    assert_same(loaded.state_dict(), saved.state_dict())
    assert list(state) == keys
    with pytest.raises(RuntimeError, match="Unexpected key"):
        target.load_state_dict(state | {keys[0] + "s": X})
