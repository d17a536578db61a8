"""Diagrams of one module, and what their boxes know and count."""

import re
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo.events.tracing import Location
from minidynamo.views import drawing

STAGES = ["graph", "guards", "aten", "joint", "fusion", "loops"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(4), nn.Linear(4, width)
        self.outer = nn.Linear(width, 4)

    def forward(self, x):
        hidden = self.inner(self.norm(x)).tanh()
        return x + self.outer(hidden)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for width in (11, 12, 13))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def step(model, x):
    return model(x).sum()


@pytest.fixture(scope="module")
def training():
    return minidynamo.explain(step, backend="numpy")(Model(), torch.randn(2, 4))


def boxes_of(diagram):
    """The text of each box, and its classes."""
    groups = ElementTree.fromstring(diagram.pipe("svg")).findall(".//{*}g")
    texts = ((" ".join(x.text or "" for x in g.findall(".//{*}text")), g) for g in groups)
    pairs = ((text.replace("\xa0", " "), g.get("class", "").split()) for text, g in texts)
    return [(text, classes) for text, classes in pairs if "node" in classes]


def text_of(diagram):
    return "\n".join(text for text, _ in boxes_of(diagram))


@pytest.mark.parametrize("stage", STAGES)
def test_a_diagram_of_one_layer_shows_that_layer_alone(training, stage):
    diagram = training.diagram(stage, module="blocks[1]", fold=False)
    assert {*re.findall(r"(?:\[|\[2, |range\()(1[123])\b", diagram.source)} == {"12"}
    assert len(boxes_of(diagram)) < len(boxes_of(training.diagram(stage, fold=False)))


def test_a_path_has_several_spellings(training):
    paths = ("blocks[2].inner", "blocks.2.inner", "model.blocks[2].inner")
    (text,) = {text_of(training.diagram("graph", module=path)) for path in paths}
    assert "F.linear" in text and "float32[2, 13]" in text and "tanh_2" not in text
    assert "float32[2, 11]" in text_of(training.diagram("graph", module="blocks", fold=False))


def test_what_cannot_be_drawn_is_an_error(training):
    with pytest.raises(
        ValueError, match=r"'blocks.1.iner'; the nearest are model.blocks\[1\].inner"
    ):
        training.diagram("graph", module="blocks.1.iner")
    with pytest.raises(ValueError, match="no op was traced"):
        training.diagram("graph", module="blocks[-1]")
    with pytest.raises(ValueError, match="takes no module"):
        training.diagram("bytecode", module="blocks[1]")
    with pytest.raises(TypeError, match="not Linear"):
        training.diagram("graph", module=nn.Linear(1, 1))
    with pytest.raises(ValueError, match="no module was called"):
        minidynamo.explain(lambda x: x + 1)(torch.ones(2)).diagram("graph", module="blocks")


def test_a_module_is_found_between_two_breaks_and_inside_a_checkpoint():
    def function(model, x):
        x = model.blocks[0](x)
        print(end="")
        x = checkpoint(model.blocks[1], x, use_reentrant=False)
        print(end="")
        return model.blocks[2](x)

    story = minidynamo.explain(function)(Model(), torch.randn(2, 4))
    assert (story.graph_count, story.graph_break_count) == (3, 2)
    for number in range(3):
        text = text_of(story.diagram("graph", module=f"blocks[{number}]", fold=False))
        assert [f"[2, {width}]" in text for width in (11, 12, 13)] == [
            n == number for n in range(3)
        ]


def test_a_saved_diagram_of_a_module_hides_a_name_from_outside(tmp_path):
    key = "".join(reversed("xzqvwkj"))
    layers = nn.ModuleDict({key: nn.Linear(4, 7), "plain": nn.Linear(4, 9)})
    story = minidynamo.explain(lambda layers, x: [each(x) for each in layers.values()])
    story(layers, torch.ones(4)).diagram("graph", module=key).save(tmp_path / "graph.dot")
    saved = (tmp_path / "graph.dot").read_text()
    assert key not in saved and "float32[7" in saved and "float32[9" not in saved


@pytest.mark.parametrize("key", ["xzqvwkj"[::-1], str(7**6)])
def test_a_module_with_a_hidden_name_keeps_its_guards(key, tmp_path):
    layers = nn.ModuleDict({key: nn.Linear(4, 7), key * 2: nn.Linear(4, 9)})
    story = minidynamo.explain(lambda layers, x: [each(x) for each in layers.values()])
    story(layers, torch.ones(4)).diagram("guards", module=key).save(tmp_path / "guards.dot")
    saved = (tmp_path / "guards.dot").read_text()
    assert key not in saved and "float32[7" in saved and "float32[9" not in saved


def test_the_guards_of_a_module_start_at_that_module(training):
    texts = [text for text, _ in boxes_of(training.diagram("guards", module="blocks[1]"))]
    assert texts[1].startswith("model.blocks[1]: Block")


def test_a_heading_spells_the_path_as_the_boxes_do(tmp_path):
    story = minidynamo.explain(lambda model, x, by: model(x) * by)(Model(), torch.ones(4), 7**-0.5)
    story.diagram("graph", module="blocks.2.inner").save(tmp_path / "graph.svg")
    assert "inside model.blocks[2].inner" in (tmp_path / "graph.svg").read_text()


def test_a_layer_has_only_its_own_calls_of_a_shared_module():
    shared = nn.ReLU()
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), shared) for _ in range(3)))
    story = minidynamo.explain(model)(torch.ones(4))
    for path in ("[0]", "[2]"):
        assert text_of(story.diagram("graph", module=path)).count("F.relu") == 1


def test_the_backward_pass_of_a_joint_graph_has_a_panel():
    model = nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(4, 4), nn.GELU())))
    diagram = minidynamo.explain(step)(model, torch.randn(2, 4)).diagram("joint")
    assert "▸ B" in text_of(diagram.panels[0])
    assert "in the backward pass" in diagram.panels[2].source
    assert "gelu_backward" in text_of(diagram.panels[2])


def test_a_box_knows_its_lines_their_callers_and_its_modules(training):
    def line(function, offset):
        code = function.__code__
        return drawing.line_class(Location(code.co_filename, code.co_firstlineno + offset, ""))

    boxes = boxes_of(training.diagram("aten", module="blocks"))
    classes = next(classes for text, classes in boxes if "blocks[1]: Block" in text)
    assert {line(Block.forward, 1), line(Block.forward, 2)} <= {*classes}
    assert f"caller-{line(Model.forward, 2)}" in classes
    assert drawing.module_class("model.blocks[1].inner") in classes
    assert drawing.module_class("model.blocks[0]") not in classes


@pytest.mark.parametrize("stage", ["aten", "joint", "fusion"])
def test_a_return_box_counts_what_the_graph_returns(training, stage):
    overviews = (x for x in training.diagram(stage).panels if "graph_0: " in x.source)
    returns = [text for x in overviews for text, _ in boxes_of(x) if text.startswith("return")]
    assert any(text.endswith(" and 17 more") for text in returns)  # A gradient for each weight.


def test_a_return_box_counts_the_inputs_that_are_saved_too(training):
    (forward,) = training.graphs_at("forward")
    count = len(forward.module.graph.output_node().args[0])
    assert f"and {count - 1} more" in text_of(training.diagram("fusion").panels[0])


@pytest.mark.parametrize("fold", [True, False])
def test_a_kernel_shows_the_shapes_that_it_writes(training, fold):
    """Of the three gradients of the first norm, only those of its weights are needed."""
    boxes = boxes_of(training.diagram("fusion", module="blocks[0]", fold=fold))
    (text,) = (
        text for text, _ in boxes if "layer_norm_backward" in text and "return " not in text[:7]
    )
    assert "float32[4]" in text and "float32[2, 4]" not in text


def test_a_label_of_any_length_is_drawn():
    text = "é&" * 9000
    story = minidynamo.explain(lambda x, text: x * len(text))(torch.ones(2), text)
    assert text_of(story.diagram("guards", fold=False)).count("é") == 9000
    diagram, lines = drawing.Diagram.blank("lines"), range(2000)
    diagram.box("box", [drawing.code("x")], drawing.FOLDED, [Location("f", n, "") for n in lines])
    assert len(boxes_of(diagram)[0][1]) == 2001


@pytest.mark.slow
def test_any_layer_of_gpt2_can_be_opened():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 12, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    story = minidynamo.explain(model, backend="numpy")(torch.randint(50, (2, 8)))
    for stage in STAGES:
        assert 1 < len(boxes_of(story.diagram(stage, module="transformer.h.7"))) < 60
    attention = text_of(story.diagram("fusion", module="transformer.h[7].attn", fold=False))
    assert "flash_attention_for_cpu(" in attention
    assert text_of(story.diagram("joint")).count("12 × GPT2Block  ▸ A") == 2
    assert "and 147 more" in text_of(story.diagram("joint"))
    for wrapper in (wrapper for graph in story.graphs_at() for wrapper in graph.wrappers):
        calls = [each.origin for each in wrapper.unfused if "attention" in each.op]
        assert {x.modules[-1][0] for x in calls} == {
            f"self.transformer.h[{n}].attn" for n in range(12)
        }
        assert {*calls} <= {x for line in wrapper.line_origins for x in line}
