"""Inference tensors, and an `autograd.Function` that no backward pass will reach."""

import collections

import pytest
import torch
from guards.scenarios import check_scenario, outcome
from harness import check, collect, name_of

SCENARIOS = []
scenario = collect(SCENARIOS)
Pair = collections.namedtuple("Pair", "first second")


def inference_tensor(requires_grad=False):
    with torch.inference_mode():
        return torch.rand(3, requires_grad=requires_grad)


def with_gradient(function, x, weight):
    result = function(x, weight)
    incoming = torch.ones(result.shape)
    return result, result.requires_grad and torch.autograd.grad(result, weight, incoming)


USES = {
    "saved": lambda x, weight: (x * weight).sin(),
    "view saved": lambda x, weight: (x[1:] * weight[1:]).sin(),
    "not saved": lambda x, weight: (x + weight).sin(),
    "result saved": lambda x, weight: ((x + 1) * weight).sin(),
    "written": lambda x, weight: x.detach().add_(1) + weight,
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", USES)
def test_an_inference_tensor_arrives_in_a_later_call(name, requires_grad):
    def run(compile):
        compiled, weight = compile(USES[name]), torch.rand(3, requires_grad=True)
        plain = torch.rand(3, requires_grad=requires_grad)
        inputs = plain, inference_tensor(requires_grad), plain
        return [outcome(with_gradient, compiled, x, weight) for x in inputs]

    check_scenario(run)


@pytest.mark.parametrize("name", USES)
def test_an_inference_tensor_is_made_inside(name):
    def function(x, weight):
        with torch.inference_mode():
            y = x * weight
        return USES[name](y, weight)

    def run(compile):
        weight = torch.rand(3, requires_grad=True)
        return compile(torch.sin)(weight), outcome(
            with_gradient, compile(function), torch.rand(3), weight
        )

    check_scenario(run)


@pytest.mark.needs("polyfills")
def test_views_inside_inference_mode():
    def function(weight):
        with torch.inference_mode():
            views = weight[1:], weight.view(-1), weight.detach(), weight.unbind()[0]
            views += weight.T, weight.reshape(-1), weight.narrow(0, 0, 1), *weight.chunk(2)
            return weight + 1, [each.requires_grad for each in views], views

    check(function, torch.rand(2, 3, requires_grad=True), backend="auto")


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, log, factor=2):
        return Pair(x * factor, x + 1)

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(output[0])
        inputs[1].append((inputs[2], context.needs_input_grad))


@pytest.mark.needs("polyfills", "autograd")
def test_setup_context_runs_in_the_graph_with_the_defaults():
    check(lambda x, log: Scaled.apply(x, log), torch.rand(3), [], backend="auto")


@scenario
def result_that_requires_grad_is_detached(compile):
    weight = torch.ones(3, requires_grad=True)

    class Leak(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            with torch.enable_grad():
                return x * weight, weight[1:]

    return compile(lambda x: [each + 1 for each in Leak.apply(x)])(torch.ones(3))


@scenario
def dirty_tensor_is_not_returned(compile):
    class Forgetful(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.add_(1) * 2

        @staticmethod
        def setup_context(context, inputs, output):
            context.mark_dirty(*inputs)

    x = torch.ones(3)
    return outcome(compile(lambda x: Forgetful.apply(x + 1)), x), x


@scenario
def context_is_misused(compile):
    def use(misuse):
        class Careless(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                misuse(context, x)
                return x + 1

        return outcome(compile(lambda x: Careless.apply(x * 2)), torch.ones(3))

    return [
        use(lambda context, x: context.save_for_backward(3)),
        use(lambda context, x: context.mark_non_differentiable(3)),
        use(lambda context, x: context.set_materialize_grads(None)),
        use(lambda context, x: context.saved_tensors),
    ]


@pytest.mark.parametrize("program", SCENARIOS, ids=name_of)
def test_scenario(program):
    check_scenario(program)
