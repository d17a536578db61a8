"""The diagrams, as Graphviz really renders them."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import graphviz
import pytest
import torch
from torch import nn

import minidynamo

STAGES = ["graph", "guards"]


def branch(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


def explained(function, *inputs):
    explanation = minidynamo.explain(function, backend="eager")(*inputs)
    torch.testing.assert_close(explanation.result, function(*inputs))
    assert explanation.graph_count > 0
    return explanation


def texts_in(diagram):
    svg = ElementTree.fromstring(diagram.pipe("svg"))
    return [each.text.replace("\xa0", " ") for each in svg.findall(".//{*}text") if each.text]


@pytest.fixture
def explanation(monkeypatch):
    monkeypatch.setenv("PATH", "")  # No `dot` program can be found.
    return explained(branch, torch.randn(10), torch.ones(10))


def test_the_graph_shows_ops_lines_the_break_and_the_side_not_taken(explanation):
    texts = texts_in(explanation.diagram("graph"))
    assert {"abs_1 = torch.abs(a)", "float32[10]", "mul = x * b"} <= set(texts)
    assert explanation.break_reasons[0].reason in texts
    assert any(text.endswith("if b.sum() < 0:") for text in texts)
    untaken = "not reached, or left uncompiled"
    assert untaken in texts
    explanation.again(torch.randn(10), -torch.ones(10))
    assert untaken not in texts_in(explanation.diagram("graph"))


def test_the_guards_show_what_failed(explanation):
    assert "a: Tensor float32[10], strides (1,), cpu" in texts_in(explanation.diagram("guards"))
    explanation.again(torch.randn(10).double(), torch.ones(10))
    texts = texts_in(explanation.diagram("guards"))
    assert {"a.dtype", "was torch.float32", "is now torch.float64"} <= set(texts)


def test_a_large_graph_has_a_box_for_each_line():
    class Deep(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            y = self.layer(x).sin().cos().exp().sin().cos().exp().sin()
            return x + y.sin().cos().exp().sin().cos().exp().sin()

    explanation = explained(Deep(), torch.randn(2, 4))
    texts = texts_in(explanation.diagram("graph"))
    assert "F.linear, sin, cos, exp, sin, cos, exp, sin" in texts
    assert "reads self_layer_weight, self_layer_bias" in texts
    assert "self.layer" in texts_in(explanation.diagram("guards"))


@pytest.mark.parametrize("stage", STAGES)
def test_it_is_a_digraph_that_jupyter_shows(explanation, stage):
    diagram = explanation.diagram(stage)
    assert isinstance(diagram, graphviz.Digraph)
    assert "<svg" in diagram._repr_mimebundle_()["image/svg+xml"]
    legend = {"graph": "your line", "guards": "folded guards"}[stage]
    assert legend in map(str.strip, texts_in(diagram))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "suffix, start", [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")]
)
def test_it_saves_in_the_format_of_the_suffix(explanation, stage, suffix, start, tmp_path):
    path = tmp_path / "new földer" / f"picture.{suffix}"
    assert explanation.diagram(stage).save(path) == str(path)
    assert path.read_bytes().startswith(start)


def test_render_works_as_users_of_graphviz_expect(explanation, tmp_path):
    path = explanation.diagram("graph").render("picture", tmp_path, format="png", cleanup=True)
    assert path == str(tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_format_lists_the_valid_ones(explanation, tmp_path):
    with pytest.raises(
        ValueError, match="unknown format 'doc'; the formats are svg, png, pdf, dot"
    ):
        explanation.diagram("graph").save(tmp_path / "picture.doc")
    assert not list(tmp_path.iterdir())


def test_the_users_text_appears_literally():
    def größe(x, table):
        return x + table["<b>{é}&lt;\\N]'"]

    key = "<b>{é}&lt;\\N]'"
    explanation = explained(größe, torch.ones(2), {key: 2})
    graph, guards = (" ".join(texts_in(explanation.diagram(stage))) for stage in STAGES)
    assert f"table[{key!r}]" in graph and "größe" in graph
    assert f"table[{key!r}] == 2" in guards
    assert f"table[{key!r}] == 2" in str(explanation)


@pytest.mark.parametrize("stage", STAGES)
def test_a_loop_with_a_break_and_a_call_without_tensors_can_be_drawn(stage):
    def loop(x):
        for turn in range(3):
            x = x + turn
            minidynamo.graph_break()
        return x

    assert any(
        "resume_loop" in text for text in texts_in(explained(loop, torch.ones(2)).diagram(stage))
    )
    assert any(
        "<lambda>" in text for text in texts_in(minidynamo.explain(lambda: 1)().diagram(stage))
    )


PROGRAM = """
import sys, torch, minidynamo
assert "pygraphviz" not in sys.modules

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        y = self.layer(x).tanh()
        return y * y if x.sum() > 0 else y

explanation = minidynamo.explain(Model(), backend="numpy")(torch.ones(2, 4)).again(torch.ones(3, 4))
assert explanation.graph_count > 1
print(explanation)
for stage in minidynamo.views.explanation.STAGES:
    print(explanation.text(stage))
for stage in ("graph", "guards"):
    print(explanation.diagram(stage).pipe("svg", encoding="utf-8"))
assert "sympy" not in sys.modules and "torch._dynamo" not in sys.modules
"""


def test_all_views_are_the_same_from_run_to_run_and_load_neither_sympy_nor_dynamo(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    outputs = []
    for seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        command = [sys.executable, tmp_path / "program.py"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        outputs.append(done.stdout)
    assert outputs[0] == outputs[1]
    assert "<svg" in outputs[0] and " at 0x" not in outputs[0]
