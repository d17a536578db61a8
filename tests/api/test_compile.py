import copy
import functools
import inspect
import io
import pickle
import warnings

import pytest
import torch
from harness import Graphs, assert_same
from torch import nn

import minidynamo
from minidynamo import backends
from minidynamo.tracer.frame import HANDLERS


@minidynamo.compile
def decorated(x, gain=2):
    """Scale."""
    return x * gain


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear, self.label = nn.Linear(width, width), "block"

    def forward(self, x):
        return self.linear(x).relu() + x

    def twice(self, x):
        return self(self(x))

    @minidynamo.compile(backend="eager")
    def method(self, x):
        return self.linear(x) * 2


def test_functions_methods_and_other_callables():
    x, block = torch.ones(4), Block()
    assert_same(decorated(x, gain=3), x * 3)
    assert_same(block.method(x), block.linear(x) * 2)
    for function in (
        block.twice,
        torch.sin,
        torch.Tensor.cos,
        nn.functional.gelu,
        Block(4).forward,
    ):
        assert_same(minidynamo.compile(function, fullgraph=True)(x), function(x))
    assert minidynamo.stats().graphs == 7
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Scale.")
    assert str(inspect.signature(decorated)) == "(x, gain=2)"


@pytest.mark.needs("views")
def test_a_compiled_function_is_inlined_into_another():
    explanation = minidynamo.explain(lambda x: decorated(x) + minidynamo_block(x))
    minidynamo_block = minidynamo.compile(Block())
    assert explanation(torch.ones(4)).graph_count == 1


@pytest.mark.needs("views")
def test_explain_counts_and_disturbs_nothing():
    def function(x):
        return torch.sum(torch.mean(x, 1))

    compiled, x = minidynamo.compile(function), torch.randn(3, 4)
    for _ in range(2):
        found = minidynamo.explain(function)(x)
        assert (found.graph_count, found.graph_break_count, found.op_count) == (1, 0, 2)
        before = minidynamo.stats()
        compiled(x)
    assert minidynamo.stats() == before and before.recompiles == 0


def test_a_function_without_tensors_is_traced_all_the_same():
    assert minidynamo.compile(lambda: minidynamo.is_compiling())() is True
    assert minidynamo.is_compiling() is False


def test_sixteen_instances_share_their_code():
    blocks = [Block() for _ in range(16)]
    ours = theirs = torch.randn(2, 4)
    for block in blocks:
        ours, theirs = minidynamo.compile(block)(ours), block(theirs)
    assert_same(ours, theirs)
    assert 1 <= minidynamo.stats().graphs <= 2


def test_twenty_different_modules_all_run_compiled():
    activations = [nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.Sigmoid]
    for n in range(20):
        layers = [nn.Linear(3, 3 + n), *(activations[n % 5]() for _ in range(1 + n // 5))]
        model, x = nn.Sequential(*layers), torch.randn(2, 3)
        with torch.no_grad():
            assert_same(minidynamo.compile(model)(x), model(x))
    assert (minidynamo.stats().graphs, minidynamo.stats().fallbacks) == (20, 0)


@pytest.mark.needs("nn")
def test_a_compiled_module_is_still_the_module():
    block, x = Block(), torch.ones(4)
    compiled = minidynamo.compile(block)
    assert isinstance(compiled, Block) and compiled.linear is block.linear
    assert list(compiled.state_dict()) == ["linear.weight", "linear.bias"]
    assert compiled.eval() is compiled and not block.training
    compiled.label = "changed"
    assert block.label == "changed" and repr(compiled) == repr(block)
    assert_same((compiled.twice(x), compiled.forward(x)), (block.twice(x), block(x)))
    assert minidynamo.stats().graphs == 3
    sequence = minidynamo.compile(nn.Sequential(block, nn.Tanh()))
    assert len(sequence) == 2 and type(sequence[:1]) is nn.Sequential


@pytest.mark.needs("nn")
def test_a_compiled_module_can_be_patched_and_parametrized():
    compiled, x = minidynamo.compile(nn.Linear(2, 2)), torch.ones(2)
    want = compiled(x)
    nn.utils.parametrizations.weight_norm(compiled)
    assert_same((compiled(x), compiled.weight.shape), (want, torch.Size((2, 2))))
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) * 2
    assert_same(compiled(x), want * 2)
    assert minidynamo.stats().graphs == 3


def test_compiling_over_other_descriptors():
    class Holder:
        cached = minidynamo.compile(functools.cache(lambda self, n: n + 1))
        static = minidynamo.compile(staticmethod(lambda x: x + 1), fullgraph=True)

    assert (Holder().cached(1), Holder().static(torch.ones(()))) == (2, 2)


def through_torch_save(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.needs("nn")
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save]
)
def test_copying_and_saving(duplicate):
    compiled, x = minidynamo.compile(Block(), backend="aten"), torch.ones(4)
    holder = duplicate(nn.Sequential(compiled))
    assert_same(holder(x), compiled._original_module(x))
    assert holder[0].linear.weight is not compiled.linear.weight
    assert minidynamo.stats().graphs == 1
    assert duplicate(decorated) is decorated

    patched = Block()
    patched.forward = minidynamo.compile(patched.forward)
    twin = duplicate(patched)
    nn.init.zeros_(twin.linear.weight), nn.init.zeros_(twin.linear.bias)
    assert_same(twin(x).detach(), x)


def test_disable_covers_callees_too():
    def inner(x):
        return x.sin()

    excluded = minidynamo.disable(lambda x: inner(x) + 1)
    graphs = Graphs()
    result = minidynamo.compile(lambda x: excluded(x * 2) * 3, backend=graphs)(torch.ones(1))
    assert_same(result, (torch.tensor([2.0]).sin() + 1) * 3)
    assert len(graphs) == 2 and not any("sin" in graph.code for graph in graphs)


def test_fullgraph_raises_with_the_stack_and_a_remedy():
    def helper(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(minidynamo.GraphBreakError) as raised:
        minidynamo.compile(lambda x: helper(x) + 1, fullgraph=True)(torch.ones(1))
    for part in ("data of a tensor", "in <lambda>", "in helper", "x.sum() > 0", "torch.where"):
        assert part in str(raised.value)


def test_reset_forgets_compiled_code():
    decorated(torch.ones(1))
    minidynamo.reset()
    assert minidynamo.stats() == minidynamo.Stats(0, 0, 0, 0, 0, 0)
    decorated(torch.ones(1))
    assert (minidynamo.stats().graphs, minidynamo.stats().recompiles) == (1, 0)


def test_a_registered_backend_gets_the_graph_and_real_inputs(monkeypatch):
    monkeypatch.setattr(backends, "REGISTERED", {})
    seen = []

    @minidynamo.register_backend
    def mine(graph, example_inputs):
        seen.extend(example_inputs)
        return lambda *inputs: [each + 100 for each in graph(*inputs)]

    x = torch.ones(1)
    assert minidynamo.compile(lambda x: x + 1, backend="mine")(x) == 102
    assert seen[0] is x and "mine" in minidynamo.list_backends()


def test_a_bound_method_as_a_backend_outlives_its_first_user():
    graphs = Graphs()
    first = minidynamo.compile(abs, backend=graphs.__call__)
    second = minidynamo.compile(lambda x: x + 1, backend=graphs.__call__)
    del first
    assert second(torch.ones(())) == 2 and len(graphs) == 1


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("when", ["compiling", "running"])
def test_an_error_of_the_users_backend_is_passed_on(strict, when):
    def fail(*args):
        raise ZeroDivisionError("mine")

    backend = fail if when == "compiling" else lambda graph, inputs: fail
    with minidynamo.config.patch(strict=strict), pytest.raises(ZeroDivisionError, match="mine"):
        minidynamo.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def test_without_a_plug_in_a_backend_only_gets_the_sizes_that_it_saw(monkeypatch):
    monkeypatch.setattr(backends.WRAPPERS, "find", lambda key: None)
    seen = []

    def backend(graph, inputs):
        return lambda *given: seen.append(len(given[0])) or graph.forward(*given)

    compiled = minidynamo.compile(lambda x: x * len(x), backend=backend, dynamic=True)
    for size in (3, 4, 3):
        assert compiled(torch.ones(size)).tolist() == [size] * size
    assert seen == [3, 3] and minidynamo.stats().graphs == 1


@pytest.mark.parametrize("where", ["tracer", "kernel"])
def test_a_fault_of_ours_costs_no_result(where, monkeypatch):
    if where == "tracer":
        monkeypatch.setitem(HANDLERS, "OPERATOR", None)
    else:
        monkeypatch.setitem(backends.BUILTIN, "eager", lambda graph, inputs: lambda x: None + 1)
    compiled = minidynamo.compile(lambda x: x + 1, backend="eager")
    with pytest.raises(minidynamo.InternalError):
        compiled(torch.ones(1))
    minidynamo.reset()
    with minidynamo.config.patch(strict=False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [compiled(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert [each.category for each in caught] == [minidynamo.FallbackWarning]
    assert minidynamo.stats().fallbacks == 1


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: minidynamo.compile(abs, backend="tvm"), ValueError, "'eager', 'numpy'"),
        (lambda: minidynamo.compile(abs, backend=3), TypeError, "'numpy'.*or a callable"),
        (
            lambda: minidynamo.compile(speed="fast"),
            TypeError,
            "backend, fullgraph, dynamic, passes and check",
        ),
        (lambda: minidynamo.compile(abs, dynamic="yes"), TypeError, "None, True or False"),
        (lambda: minidynamo.compile(abs, fullgraph=None), TypeError, "True or False"),
        (
            lambda: minidynamo.compile("abs"),
            TypeError,
            "function, a method or an nn.Module, not str",
        ),
        pytest.param(
            lambda: minidynamo.explain(3), TypeError, "not int", marks=pytest.mark.needs("views")
        ),
        (lambda: minidynamo.disable(3), TypeError, "not int"),
        (lambda: minidynamo.register_backend(abs, name="numpy"), ValueError, "built-in"),
        (lambda: minidynamo.mark_dynamic(torch.ones(2), 1), IndexError, "out of range"),
        (lambda: setattr(minidynamo.config, "limit", 1), AttributeError, "recompile_limit"),
        (lambda: setattr(minidynamo.config, "recompile_limit", 0), ValueError, "positive int"),
    ],
)
def test_bad_input_names_what_is_valid(call, error, message):
    with pytest.raises(error, match=message):
        call()
