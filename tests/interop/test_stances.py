"""`torch.compiler.set_stance` governs our compiled functions as it does torch's."""

import pytest
import torch
from harness import Graphs, assert_same
from torch import nn
from torch.compiler import set_stance

import minidynamo
from minidynamo import _runtime

X = torch.zeros(2)


def is_compiled(x):
    return x + minidynamo.is_compiling()


def ran_compiled(function, x=X):
    return bool(function(x).all())


class Model(nn.Module):
    def forward(self, x):
        return is_compiled(x)

    def generate(self, x):
        return self(x) * self.forward(x)


@pytest.fixture(autouse=True)
def default_stance():
    yield
    set_stance("default")


@pytest.fixture(params=["function", pytest.param("method", marks=pytest.mark.needs("nn"))])
def compiled(request):
    if request.param == "function":
        return minidynamo.compile(lambda x: is_compiled(x), backend="eager")
    return minidynamo.compile(Model(), backend="eager").generate


def test_force_eager_as_a_call_a_block_and_a_decorator(compiled):
    set_stance("force_eager")
    assert not ran_compiled(compiled) and minidynamo.stats().frames == 0
    set_stance("default")
    assert ran_compiled(compiled)
    graphs = minidynamo.stats().graphs
    with set_stance("force_eager"):
        assert not ran_compiled(compiled)
    assert not set_stance("force_eager")(ran_compiled)(compiled)
    assert ran_compiled(compiled) and minidynamo.stats().graphs == graphs


def test_eager_on_recompile(compiled):
    compiled(X)
    before = minidynamo.stats()
    with set_stance("eager_on_recompile"):
        assert ran_compiled(compiled) and not ran_compiled(compiled, X.double())
    assert minidynamo.stats() == before
    assert ran_compiled(compiled, X.double())


def test_fail_on_recompile(compiled):
    compiled(X)
    with set_stance("fail_on_recompile"):
        assert ran_compiled(compiled)
        with pytest.raises(RuntimeError, match=r"'fail_on_recompile'\. What has changed: .*dtype"):
            compiled(X.double())
    assert ran_compiled(compiled, X.double())


@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
def test_eager_then_compile_makes_one_graph_for_all_sizes(stance):
    compiled = minidynamo.compile(is_compiled)
    with set_stance(stance):
        ran = [ran_compiled(compiled, torch.zeros(size)) for size in (2, 3, 4)]
    assert ran == [False, True, True] and minidynamo.stats().graphs == 1


def test_force_backend(compiled):
    compiled(X)
    with set_stance(force_backend=(graphs := Graphs())):
        assert ran_compiled(compiled)
        count = len(graphs)
        assert ran_compiled(compiled)
    assert ran_compiled(compiled) and len(graphs) == count == minidynamo.stats().graphs / 2


def test_a_miss_after_a_break_keeps_what_came_before(capsys):
    def function(x, y):
        print("once")
        return is_compiled(y)

    compiled = minidynamo.compile(function)
    compiled(X, X)
    with set_stance("eager_on_recompile"):
        assert_same(compiled(X, X.double()), X.double())
    assert capsys.readouterr().out == "once\n" * 2


@pytest.mark.needs("views")
@pytest.mark.parametrize("stance", ["force_eager", "eager_on_recompile"])
def test_while_watching(stance):
    with minidynamo.watch(), set_stance(stance):
        assert not ran_compiled(minidynamo.compile(is_compiled))


def test_an_unknown_stance_is_an_error():
    with set_stance("lazy"), pytest.raises(RuntimeError, match="unknown stance 'lazy'"):
        minidynamo.compile(is_compiled)(X)


@pytest.mark.parametrize("stance", ["default", "fail_on_recompile"])
def test_a_cached_call_asks_python_nothing(stance, monkeypatch):
    compiled = minidynamo.compile(is_compiled)
    compiled(X)
    with set_stance(stance):
        compiled(X)
        monkeypatch.setattr(_runtime, "under_stance", None)
        assert ran_compiled(compiled)
        monkeypatch.undo()
