"""The kernel suite, part 5: sizes and numbers that are known only at run time, and gradients."""

import keyword
import re

import pytest
import torch
import torch.nn.functional as F

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated, WrapperGenerated


def compare_calls(check, function, calls, graphs=1, kernels=None):
    minidynamo.reset()
    compiled = minidynamo.compile(function, backend=check.target, dynamic=True, fullgraph=True)
    before = minidynamo.stats().graphs
    with events.recording() as record:
        for arguments in calls:
            ours, theirs = check.copies(arguments), check.copies(arguments)
            check.assert_same([compiled(*ours), ours], [function(*theirs), theirs])
    generated = [event for event in record if isinstance(event, KernelGenerated)]
    assert minidynamo.stats().graphs - before <= graphs
    assert generated if kernels is None else len(generated) == kernels


def whole(*shape):
    return torch.randint(-8, 9, shape).float()


@pytest.mark.needs("nn")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x * w + x.shape[0]).relu(),
        lambda x, w: F.layer_norm(x + 1, x.shape[-1:], w).softmax(-1),
        lambda x, w: (x * w).mean(1) / x.size(-1),
        lambda x, w: (x + w).view(-1, x.size(-1)).argmax(0),
        lambda x, w: (x + w).transpose(0, 1).flatten(1) * 2,
        lambda x, w: torch.cat([x * w, -x], 1) + 1,
        lambda x, w: x.tril() + torch.arange(x.size(-1), device=x.device),
    ],
)
def test_one_kernel_serves_many_sizes(check, function):
    shapes = [(3, 5, 7), (2, 9, 4), (6, 3, 300)]
    calls = [(whole(*shape), whole(shape[-1])) for shape in shapes]
    compare_calls(check, function, calls, kernels=1)


def test_the_kind_of_reduction_that_was_chosen_is_right_at_other_sizes(check):
    calls = [(whole(600, 260),), (whole(2, 3),), (whole(5, 3011),)]
    for order in (calls, calls[1:] + calls[:1]):
        compare_calls(check, lambda x: ((x * 2).sum(), x.amax(0), x - x.mean()), order)


def test_a_computed_size_may_be_zero(check):
    calls = [(whole(length, 3),) for length in (9, 6, 2)]
    compare_calls(check, lambda x: (x[2:] * 2, (x[2:] + 1).sum(0)), calls, graphs=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_numbers_are_arguments_of_the_kernel(check, dtype):
    def step(weight, grad, rate, count):
        weight.add_(grad * (1 / (1 - 0.9**count)), alpha=-rate)
        return (weight > rate) * count, weight.clamp(max=rate)

    tensors = torch.randn(40, dtype=dtype), torch.randn(40, dtype=dtype)
    compare_calls(check, step, [(*tensors, 0.1 / turn, turn + 1) for turn in range(1, 6)], graphs=2)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(12), torch.nn.Linear(12, 24)

    def forward(self, x, classes):
        gate, value = self.linear(self.norm(x)).chunk(2, -1)
        return F.cross_entropy((F.gelu(gate) * value.softmax(-1) + x).flatten(0, 1), classes)


@pytest.mark.needs("nn", "autograd")
@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_graphs_are_fused(check, dynamic):
    minidynamo.reset()
    layer = Layer().to(check.device)
    compiled = minidynamo.compile(layer, backend=check.target, dynamic=dynamic)
    with events.recording() as record:
        for length in (5, 7)[: 1 + dynamic]:
            inputs = check.copies([torch.randn(3, length, 12), torch.randint(12, (3 * length,))])
            ours, theirs = (
                torch.autograd.grad(each(*inputs), layer.parameters()) for each in (compiled, layer)
            )
            check.assert_same(ours, theirs)
    fused = {op for event in record if isinstance(event, KernelGenerated) for op in event.ops}
    assert {"aten.gelu_backward.default", "aten.native_layer_norm_backward.default"} <= fused


def test_saved_tensors_may_come_back_with_other_strides(checker):
    def function(x):
        return (x.sin() @ x).tanh().sum()

    x = torch.randn(6, 6, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), torch.t):
        loss = minidynamo.compile(function, backend="numpy")(x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(function(x), x))


WRAPPERS_NAMES = ["torch", "math", "allocate", "Tensor", "aten", "max", "float", "inf", "consume"]
KERNELS_NAMES = ["np", "fused_mul_add_0", "fused_mul_add_0_tile", "x_part0", "n0_float32"]


@pytest.mark.parametrize("name", WRAPPERS_NAMES + KERNELS_NAMES)
@pytest.mark.parametrize(
    "formula, values",
    [
        ("(x * {0} + 1).roll({0})[{0} - 6 :].clamp(max=1e999) / -(-{0} // 2)", [6, 7]),
        ("(x[1:] * {0}[1:] + x[:-1]).roll(1) * scale", [torch.arange(9.0), torch.ones(9)]),
    ],
    ids=["number", "tensor"],
)
def test_a_name_of_the_users_shadows_none_of_generated_code(name, formula, values):
    function = eval(f"lambda x, {name}, scale: {formula.format(name)}")
    compiled = minidynamo.compile(function, backend="numpy", dynamic=True, fullgraph=True)
    with events.recording() as record:
        for value in values:
            x = torch.randn(9)
            torch.testing.assert_close(compiled(x, value, 0.5), function(x, value, 0.5))
    assert any(isinstance(each, KernelGenerated) for each in record)


@pytest.mark.needs("codegen.c")
@pytest.mark.parametrize("name", ["sinf", "within_one_f4"])
def test_a_name_of_the_users_shadows_no_function_of_c(name):
    function, x = eval(f"lambda {name}: ({name} + 1).sin()"), torch.randn(9)
    torch.testing.assert_close(minidynamo.compile(function, backend="c")(x), function(x))
    assert minidynamo.stats().kernels == 1


@pytest.mark.parametrize("backend", ["numpy", "c"])
@pytest.mark.parametrize("value", [3, torch.arange(9.0)], ids=["number", "tensor"])
def test_every_name_in_generated_code_may_also_be_the_users(backend, value):
    def run(names):
        terms = " + ".join(f"(x * {name}).sin()" for name in names)
        function = eval(f"lambda x, {', '.join(names)}: (({terms}).roll(1).t(), x.add_(1).sum())")
        compiled = minidynamo.compile(function, backend=backend, dynamic=True, fullgraph=True)
        x, values = torch.randn(9), [value * 1 for _ in names]
        expected = function(x.clone(), *values)
        with events.recording() as record:
            torch.testing.assert_close(compiled(x, *values), expected, rtol=1e-4, atol=1e-4)
        wrappers = [each for each in record if isinstance(each, WrapperGenerated)]
        assert wrappers[0].kernels
        return re.sub(r"(# |// ).*", "", wrappers[0].source)

    words = set(re.findall(r"\b[A-Za-z]\w*", run(["y"])))
    assert {"torch", "threads"} <= words
    run(sorted(words - {"x", *keyword.kwlist}))
