"""What `explain` counts and says."""

import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo.events import Event, Postponed
from minidynamo.views.calls import CallStarted
from minidynamo.views.focus import Focus
from minidynamo.views.logs import CHANNELS


def explained(function, *inputs, **options):
    explanation = minidynamo.explain(function, **{"backend": "numpy", **options})(*inputs)
    torch.testing.assert_close(explanation.result, function(*inputs))
    assert explanation.graph_count > 0
    return explanation


def line_of(function, offset):
    return f"test_explanation.py:{function.__code__.co_firstlineno + offset}"


def branch(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


def loss(x, weight):
    hidden = torch.tanh(x @ weight)
    return (hidden * hidden).sum()


def test_the_counts_of_a_straight_function():
    explanation = explained(lambda x: torch.sum(torch.mean(x, 1)), torch.randn(3, 4))
    counts = explanation.graph_count, explanation.graph_break_count, explanation.op_count
    assert counts == (1, 0, 2)
    assert str(explanation).startswith("1 graph, 0 graph breaks, 2 ops, ")
    assert repr(explanation) == f"<Explanation: {explanation.summary}>"


def test_a_branch_tells_of_each_frame_its_break_and_its_kernels():
    a, b = torch.randn(10), torch.ones(10)
    explanation = explained(branch, a, b)
    assert explanation.graph_count == 2
    assert explanation.again(a, -b).again(a, b).graph_count == 3
    torch.testing.assert_close(explanation.result, branch(a, b))

    text = str(explanation)
    headings = re.findall(r"^== (\w+)", text, re.MULTILINE)
    first = branch.__code__.co_firstlineno
    assert headings == ["branch", *(f"resume_branch_at_line_{first + n}" for n in (4, 3))]
    (reason,) = explanation.break_reasons
    assert f"Graph break: {reason.reason}" in text
    assert f"line {first + 2}, in branch\n      if b.sum() < 0:" in text
    assert reason.remedy in " ".join(text.split())
    assert f"# {line_of(branch, 1)}: x = a / (torch.abs(a) + 1)\n" in text
    assert "abs_1: float32[10] = torch.abs(a)" in text
    assert "def branch(" in text and "fuses abs, add, div" in text


def test_it_has_a_cache_of_its_own():
    x = torch.randn(3)
    compiled = minidynamo.compile(branch)
    compiled(x, x)
    assert explained(compiled, x, x).graph_count == 2
    graphs = minidynamo.stats().graphs
    compiled(x, x)
    assert minidynamo.stats().graphs == graphs


def test_a_recompile_gives_the_old_and_new_value_and_the_line():
    def power(x, name):
        return x.sin() if name == "sin" else x.cos()

    x = torch.randn(3)
    explanation = explained(power, x, "sin").again(x, "cos")
    torch.testing.assert_close(explanation.result, x.cos())
    assert len(explanation.recompiles) == 1
    assert re.search(
        rf"guards of entry 0 failed\n +# {line_of(power, 1)}: .*\n +name was 'sin', is now 'cos'",
        str(explanation),
    )


def test_a_fixed_size_names_the_op_and_the_line():
    def resize(x):
        y = x + 1
        return torch.nn.functional.pixel_shuffle(y, 2)

    explanation = explained(resize, torch.randn(2, 4, 3, 5), dynamic=True)
    assert explanation.fixed_sizes
    assert re.search(
        rf"Size fixed by pixel_shuffle: x.size\(1\).* == \d\n +# {line_of(resize, 2)}:",
        str(explanation),
    )


def test_a_kernel_says_why_it_fused_no_more():
    explanation = explained(loss, torch.randn(8, 4), torch.randn(4, 4))
    (kernel,) = explanation.kernels
    (refusal,) = kernel.refusals
    assert f"fuses tanh, mul, sum\n    but not mm: {refusal.reason}" in str(explanation)
    assert kernel.source in explanation.text("kernels")


@pytest.mark.parametrize(
    "stage, expected",
    [
        ("graph", "= torch.tanh(matmul)"),
        ("aten", "= aten.tanh.default(mm)"),
        ("primitives", "= tanh(v"),
        ("joint", "# adds up two gradients"),
        ("forward", "= aten.mm.default(x, weight)"),
        ("backward", "= aten.tanh_backward.default("),
        ("saved", "float32[8, 4], 128 bytes"),
        ("guards", "weight.shape == (4, 4)"),
        ("kernels", "np.tanh("),
    ],
)
def test_each_level_of_training_prints_with_its_source_lines(stage, expected):
    weight = torch.randn(4, 4, requires_grad=True)
    text = explained(loss, torch.randn(8, 4), weight).text(stage)
    assert expected in text
    assert f"{line_of(loss, 1)}: hidden = torch.tanh(x @ weight)" in text
    assert weight.grad is None


def test_the_result_of_an_explained_call_still_has_eagers_gradients():
    x, weight = torch.randn(8, 4), torch.randn(4, 4, requires_grad=True)
    explanation = explained(loss, x, weight)
    assert explanation.saved_bytes == 8 * 4 * 4
    assert {each.name for each in explanation.saved_tensors if each.is_input} == {"x"}
    assert f"# backward of {line_of(loss, 2)}" in explanation.text("backward")
    assert "backward" not in explanation.text("forward")
    actual = torch.autograd.grad(explanation.result, weight)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(x, weight), weight))


def test_a_checkpoint_is_listed_as_a_subgraph():
    def step(x):
        return checkpoint(lambda y: y.sin().cos(), x, use_reentrant=False)

    text = explained(step, torch.randn(3, requires_grad=True)).text("graph")
    inner, outer = re.findall(r"^def (\w+)", text, re.MULTILINE)
    assert f"checkpoint({inner}, x)" in text and ".sin()" in text.split(f"def {outer}")[0]


def test_a_listing_is_python_that_does_what_the_graph_does():
    def shuffle(x):
        y = (-2) ** x.long().abs() - x[..., None][:, ::2, 0].sum(dim=(1,), keepdim=True)
        y[0, 1:] = -y[1, :-1]
        return torch.cat([y @ y.t(), y.to(torch.float64)], dim=1) > float("-inf")

    x = torch.randn(3, 4)
    namespace = {"torch": torch}
    exec(f"from __future__ import annotations\n{explained(shuffle, x).text('graph')}", namespace)
    torch.testing.assert_close(namespace["graph_0"](x), (shuffle(x),))


def test_a_module_is_named_by_its_class():
    assert "== call of Linear ==" in str(explained(nn.Linear(3, 4), torch.randn(2, 3)))


def test_a_frame_that_is_left_uncompiled_is_mentioned():
    def greet(name):
        print(name)

    def function(x):
        greet("you")
        return x + 1

    assert "greet runs uncompiled: " in str(explained(function, torch.ones(2)))


def test_a_stage_that_was_not_reached_says_so():
    assert "Nothing reached" in explained(torch.sin, torch.ones(3)).text("backward")


@pytest.mark.parametrize("stage", ["fx", None, ["graph"]])
def test_an_unknown_stage_lists_the_valid_ones(stage):
    explanation = explained(torch.sin, torch.ones(3))
    with pytest.raises(ValueError, match="unknown stage .*'graph', 'guards', .*'joint'"):
        explanation.text(stage)
    with pytest.raises(ValueError, match="unknown stage .*the stages are 'bytecode', .*'loops'$"):
        explanation.diagram(stage)


def test_the_input_of_a_module_has_the_name_that_forward_gives_it():
    class Model(nn.Module):
        def forward(self, tokens, *, mask):
            return tokens * mask

    explanation = minidynamo.explain(Model())(torch.ones(2), mask=torch.ones(2))
    assert "def graph_0(tokens: float32[2], mask: float32[2]):" in explanation.text("graph")


def test_a_line_of_a_notebook_is_in_a_cell():
    namespace = {}
    exec(compile("f = lambda x: x + 1", "/tmp/ipykernel_7/314159.py", "exec"), namespace)
    assert "# cell:1\n" in explained(namespace["f"], torch.ones(2)).text("graph")


def test_the_trace_has_the_stack_and_what_each_instruction_added():
    text = explained(branch, torch.randn(10), torch.ones(10)).text("trace")
    assert re.search(r"OPERATOR add +\[.*abs_1: float32\[10\], 1\]  \+ add\b", text)
    assert re.search(r"POP_JUMP_IF .* graph break", text)
    assert "instructions in Module." in explained(nn.ReLU(), torch.ones(2)).text("trace")


def test_every_kind_of_event_of_compiling_has_a_log_channel():
    logged = {kind for kinds, _ in CHANNELS.values() for kind in kinds}
    kinds = {kind for kind in Event.__subclasses__() if kind.__module__.startswith("minidynamo")}
    assert logged == kinds - {CallStarted, Focus, Postponed}
