"""Each op of generated code says which line, which callers and which module it comes from."""

import numpy as np
import pytest
import torch
from torch import nn

import minidynamo
from minidynamo.codegen.targets import TARGETS
from minidynamo.events.kernels import WrapperGenerated


def lines_of(code):
    """The generated lines that work for each of the user's."""
    found = {}
    for text, origins in zip(code.source.splitlines(), code.line_origins, strict=True):
        for origin in origins:
            if origin.stack and not text.strip().startswith(("#", "//")):
                found.setdefault(origin.stack[-1].source, []).append(text.strip())
    return {source: "\n".join(texts) for source, texts in found.items()}


def two_breaks(a, b):
    x = a / (torch.abs(a) + 1)
    print(end="")
    if b.sum() < 0:
        b = b * -1
    return x * b


def test_each_call_to_aten_has_its_line():
    story = minidynamo.explain(two_breaks)(torch.randn(8), torch.ones(8))
    assert story.graph_break_count == 2
    first, second, third = map(lines_of, story.of_kind(WrapperGenerated))
    assert "div(" in first["x = a / (torch.abs(a) + 1)"]
    assert "sum" in second["if b.sum() < 0:"]
    assert "mul" in third["return x * b"]


def squash(x):
    return x.tanh()


def twice(x):
    first = squash(x)
    second = squash(first.exp())
    return second.sum(1)


@pytest.mark.parametrize("backend", ["numpy", "c", pytest.param("triton", marks=pytest.mark.slow)])
def test_each_statement_of_a_kernel_has_its_own_callers(backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    x = torch.randn(4, 8)
    story = minidynamo.explain(twice, backend=backend)(x)
    torch.testing.assert_close(story.result, twice(x))
    (kernel,) = story.kernels
    lines = zip(kernel.source.splitlines(), kernel.line_origins, strict=True)
    tanhs = [
        origin for text, each in lines if "tanh(" in text or "tanhf(" in text for origin in each
    ]
    callers = dict.fromkeys(origin.stack[0].source for origin in tanhs)
    assert [*callers] == ["first = squash(x)", "second = squash(first.exp())"]
    assert "exp" in lines_of(kernel)["second = squash(first.exp())"]
    assert "return second.sum(1)" in lines_of(kernel)
    (wrapper,) = story.of_kind(WrapperGenerated)
    assert lines_of(wrapper)["return second.sum(1)"].startswith(kernel.name)


def test_the_lines_of_a_target_that_returns_plain_text_stand_for_the_whole_kernel(monkeypatch):
    plain = TARGETS["numpy"]
    annotated = plain._replace(print_kernel=lambda *parts: "# Mine\n" + plain.print_kernel(*parts))
    monkeypatch.setitem(TARGETS, "annotated", annotated)
    (kernel,) = minidynamo.explain(twice, backend="annotated")(torch.randn(4, 8)).kernels
    assert set(kernel.line_origins) == {kernel.origins}


def test_the_backward_pass_has_the_modules_of_the_forward_pass():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh(), nn.Linear(4, 2)))
    story = minidynamo.explain(lambda model, x: model(x).sum(), backend="numpy")
    _, backward = story(model, torch.randn(3, 4)).of_kind(WrapperGenerated)
    modules = {each.modules[-1] for line in backward.line_origins for each in line if each.modules}
    assert modules == {("model[0]", "Linear"), ("model[1][0]", "Tanh"), ("model[1][1]", "Linear")}
    products = {each.origin.modules[-1][0] for each in backward.unfused if "mm" in each.op}
    assert products == {"model[0]", "model[1][1]"}


@pytest.mark.parametrize("backend", ["numpy", "c"])
def test_numpy_programs(backend):
    def program(a):
        b = np.exp(a) + 1
        c = np.sort(b)
        return np.sqrt(c) * 2

    story = minidynamo.explain(program, backend=backend)(np.ones(8))
    (wrapper,) = story.of_kind(WrapperGenerated)
    lines = lines_of(wrapper)
    assert "sort" in lines["c = np.sort(b)"]
    assert story.kernels[0].name in lines["b = np.exp(a) + 1"]
    assert "group_1(" in lines["return np.sqrt(c) * 2"]
    assert "sqrt" in lines_of(story.kernels[1])["return np.sqrt(c) * 2"]


def test_code_from_before_the_watching_has_its_lines():
    compiled = minidynamo.compile(twice, backend="numpy")
    compiled(torch.randn(4, 8))
    with minidynamo.watch() as calls:
        compiled(torch.randn(4, 8))
    assert "tanh" in lines_of(calls.kernels[0])["return x.tanh()"]
