"""Monkey-patches of torch and of classes, made before and after the first call."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from guards.scenarios import check_scenario, outcome
from harness import check, collect, name_of

from minidynamo.tracer import torch_callables

SCENARIOS = []
scenario = collect(SCENARIOS)

PATCHES = {
    "method": (torch.Tensor, "sin", lambda x: x.sin()),
    "method of Parameter": (torch.nn.Parameter, "sin", lambda x: x.sin()),
    "operator": (torch.Tensor, "__add__", lambda x: x + 1),
    "reflected operator": (torch.Tensor, "__rmul__", lambda x: 2 * x),
    "mirrored comparison": (torch.Tensor, "__gt__", lambda x: 1 < x),  # noqa: SIM300
    "operator in place": (torch.Tensor, "__iadd__", lambda x: x.clone().__iadd__(1)),
    "unary operator": (torch.Tensor, "__neg__", lambda x: -x),
    "subscript": (torch.Tensor, "__getitem__", lambda x: x[1]),
    "method behind an operator": (torch.Tensor, "reciprocal", lambda x: 1 / x),
    "method behind a function": (torch.Tensor, "softmax", lambda x: F.softmax(x, 0)),
    "operator behind a function": (torch.Tensor, "__truediv__", lambda x: F.normalize(x)),
    "function behind a function": (torch, "relu", lambda x: F.relu(x)),
    "function behind a decorator": (torch, "max_pool1d", lambda x: F.max_pool1d(x, 1)),
    "function behind _VF": (torch._VF, "dropout", lambda x: F.dropout(x, 0.0)),
    "function behind iteration": (torch.Tensor, "unbind", lambda x: next(iter(x))),
}


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_that_wraps_the_original_runs_once_per_call(name, patched_first, backend):
    owner, attribute, function = PATCHES[name]
    original = getattr(owner, attribute)

    def run(compile):
        x, calls, seen = torch.nn.Parameter(torch.rand(2, 3), requires_grad=False), [], []

        @functools.wraps(original)
        def doubled(*args, **kwargs):
            calls.append(len(args))
            return original(*args, **kwargs)[:1] if name != "subscript" else args[0].cos()

        compiled = compile(lambda x: function(x).float().exp())
        for is_patched in [patched_first, not patched_first] * 3:
            with mock.patch.object(owner, attribute, doubled) if is_patched else torch.no_grad():
                seen.append(compiled(x))
        return seen, calls

    check_scenario(run, backend)


@scenario
def method_of_one_tensor(compile):
    x, compiled = torch.rand(3), compile(lambda x: (x.sin() + 1, F.softmax(x, 0)))
    seen = [compiled(x)]
    x.sin = lambda: torch.zeros(3)
    seen.append(compiled(x))
    x.softmax = lambda dim: torch.ones(3)
    return [*seen, compiled(x), compiled(torch.rand(3))]


@scenario
def method_of_a_tensor_made_inside(compile):
    def function(x):
        y = x + 1
        y.softmax = lambda dim: x * 5
        return y.softmax(0), F.softmax(y, 0)

    return compile(function)(torch.rand(3))


@scenario
def one_op_in_place_of_another(compile):
    x, sine, relu = torch.randn(5), torch.Tensor.sin, F.relu
    compiled = compile(lambda x: (x.sin(), sine(x), F.relu(x), relu(x)))
    before = compiled(x)
    with mock.patch.object(torch.Tensor, "sin", torch.Tensor.cos):
        with mock.patch.object(F, "relu", F.silu):
            return before, compiled(x)


@scenario
def code_and_defaults_of_an_op(compile):
    x, compiled = torch.randn(5), compile(lambda x: F.leaky_relu(x) + 1)
    seen, code, defaults = [compiled(x)], F.leaky_relu.__code__, F.leaky_relu.__defaults__
    try:
        F.leaky_relu.__defaults__ = (0.5, False)
        seen.append(compiled(x))
        F.leaky_relu.__code__ = (lambda x, slope, inplace: x * slope).__code__
        seen.append(compiled(x))
    finally:
        F.leaky_relu.__code__, F.leaky_relu.__defaults__ = code, defaults
    return seen, compiled(x)


@scenario
def patch_made_and_removed_by_the_compiled_code(compile):
    def function(x):
        before, original = F.relu(x), torch.relu
        torch.relu = torch.sigmoid
        during = F.relu(x)
        torch.relu = original
        return before, during, F.relu(x)

    compiled, x = compile(function), torch.randn(5)
    return compiled(x), compiled(x)


@scenario
def mock_behind_an_op(compile):
    x, compiled = torch.randn(5), compile(lambda x: F.relu(x + 1) * 2)
    before = compiled(x)
    with mock.patch.object(torch, "relu", return_value=torch.ones(5)) as spy:
        return before, compiled(x), compiled(x), spy.call_count


@scenario
def bases_decide_what_is_an_instance(compile):
    class Plain: ...

    class Special(Plain): ...

    class Layer(Plain): ...

    questions = (
        lambda: isinstance(layer, Special),
        lambda: issubclass(Layer, Special),
        lambda: Special in Layer.__mro__,
        lambda: Special in Layer.mro(),
        lambda: Layer.__bases__[0] is Special,
        lambda: Layer.__base__ is Special,
    )
    layer, x, seen = Layer(), torch.ones(2), []
    compiled = compile(lambda x, question: x + 1 if question() else x - 1)
    for question in questions:
        for base in (Plain, Special):
            Layer.__bases__ = (base,)
            seen.append(compiled(x, question))
        compiled = compile(eval("lambda x, question: x + 1 if question() else x - 1"))
    return seen


@scenario
def bases_of_a_base_decide_what_super_finds(compile):
    class Root:
        def run(self, x):
            return x + 1

    class Mixin(Root):
        def run(self, x):
            return x * 10

    class Middle(Root): ...

    class Leaf(Middle):
        def run(self, x):
            return super().run(x)

    compiled = compile(Leaf().run)
    before = compiled(torch.ones(2))
    Middle.__bases__ = (Mixin,)
    return before, compiled(torch.ones(2))


@scenario
def bases_decide_what_is_caught(compile):
    class Failure(KeyError): ...

    def function(x):
        try:
            raise Failure
        except KeyError:
            return x + 1
        except IndexError:
            return x - 1

    compiled = compile(function)
    before = compiled(torch.ones(2))
    Failure.__bases__ = (IndexError,)
    return before, compiled(torch.ones(2))


@scenario
def operator_that_takes_another_kind_of_operand(compile):
    x, compiled = torch.rand(3), compile(lambda x: (x + 1, x == "name"))
    before = compiled(x)
    with mock.patch.object(torch.Tensor, "__eq__", lambda self, other: self * len(other)):
        return before, compiled(x)


@scenario
def hash_of_a_key(compile):
    class Key:
        def __eq__(self, other):
            return True

        __hash__ = object.__hash__

    compiled, keys = compile(lambda x, a, b: x * len({a, b})), (Key(), Key())
    seen = [compiled(torch.ones(2), *keys)]
    for replacement in (lambda self: 1, None):
        Key.__hash__ = replacement
        seen.append(outcome(compiled, torch.ones(2), *keys))
    return seen


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("program", SCENARIOS, ids=name_of)
def test_scenario(program, backend):
    check_scenario(program, backend)


@pytest.mark.parametrize("patched_first", [False, True])
@pytest.mark.parametrize("backend", ["auto", "numpy"])
def test_generated_code_sees_no_patch_that_the_program_does_not(backend, patched_first):
    functions = "mm addmm mul add sigmoid sum tanh".split()
    methods = "t view transpose permute expand contiguous clone as_strided tanh_ add_".split()

    def program(x, weight):
        y = F.linear(x, weight, weight[0]).sigmoid().tanh()
        return (y @ y.mT * 2 + 1).mT, y.reshape(-1), weight.T

    def run(compile):
        compiled, weight = compile(program), torch.rand(4, 4, requires_grad=True)
        x = torch.rand(2, 3, 4)
        if not patched_first:
            compiled(x, weight)
        with contextlib.ExitStack() as stack:
            for owner, names in ((torch, functions), (torch.Tensor, methods)):
                for name in names:
                    stack.enter_context(mock.patch.object(owner, name, side_effect=KeyError(name)))
            results = compiled(x, weight)
            return results, torch.autograd.grad(results[0].mean() + results[1].mean(), weight)

    check_scenario(run, backend)


def test_a_patched_method_is_inlined(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "sin", lambda self: self.cos() * 2)
    check(lambda x: x.sin() + 1, torch.rand(3), backend="auto")


def test_a_patch_is_not_taken_for_an_op(monkeypatch):
    monkeypatch.setattr(F, "relu", functools.wraps(F.relu)(lambda x: x))
    assert id(F.relu) not in torch_callables.candidates.__wrapped__()
