"""The diagrams, as Graphviz really renders them."""

import inspect
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import graphviz
import numpy as np
import pytest
import torch
from torch import nn

import minidynamo
from minidynamo.events.tracing import Location
from minidynamo.views.diagrams.fusion import parts_in
from minidynamo.views.drawing import line_class

STAGES = "bytecode frames rewritten graph guards aten joint fusion loops".split()


def branch(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


def explained(function, *inputs):
    explanation = minidynamo.explain(function, backend="numpy")(*inputs)
    torch.testing.assert_close(explanation.result, function(*inputs))
    assert explanation.graph_count > 0
    return explanation


def texts_in(diagram):
    svg = ElementTree.fromstring(diagram.pipe("svg"))
    return [each.text.replace("\xa0", " ") for each in svg.findall(".//{*}text") if each.text]


def boxes_and_arrows(diagram):
    """Each arrow as the text of the boxes at its ends, from the SVG."""
    svg = ElementTree.fromstring(diagram.pipe("svg"))
    boxes, arrows = {}, []
    for group in svg.findall(".//{*}g"):
        kind, name = group.get("class", "").split()[:1], group.findtext("{*}title")
        text = " | ".join(each.text or "" for each in group.findall(".//{*}text"))
        if kind == ["node"]:
            boxes[name] = text.replace("\xa0", " ")
        elif kind == ["edge"]:
            arrows.append((*(end.partition(":")[0] for end in name.split("->")), text.strip()))
    return [*boxes.values()], [(boxes[tail], boxes[head], text) for tail, head, text in arrows]


def arrow_between(diagram, tail, head):
    """The words on the arrow, or None if there is none."""
    _, arrows = boxes_and_arrows(diagram)
    return next((text for first, second, text in arrows if tail in first and head in second), None)


def size_of(diagram):
    svg = ElementTree.fromstring(diagram.pipe("svg"))
    return tuple(int(svg.get(side).removesuffix("pt")) for side in ("width", "height"))


def loss(x, weight):
    hidden = torch.tanh(x @ weight)
    return (hidden * hidden).sum()


@pytest.fixture(scope="module")
def training():
    return explained(loss, torch.randn(8, 4), torch.randn(4, 4, requires_grad=True))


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
    assert "Tensor float32[10], strides (1,), cpu" in texts_in(explanation.diagram("guards"))
    explanation.again(torch.randn(10).double(), torch.ones(10))
    texts = texts_in(explanation.diagram("guards"))
    assert {"a.dtype", "was torch.float32", "is now torch.float64"} <= set(texts)


def test_the_bytecode_shows_what_was_traced_the_break_and_what_was_not(explanation):
    diagram = explanation.diagram("bytecode")
    assert arrow_between(diagram, "OPERATOR truediv |   → truediv", "POP_JUMP_IF") == ""
    assert arrow_between(diagram, "POP_JUMP_IF", "resume_branch_at_line") == "jump"
    assert "not traced" in map(str.strip, texts_in(diagram))
    explanation.again(torch.randn(10), -torch.ones(10))
    assert "not traced" not in map(str.strip, texts_in(explanation.diagram("bytecode")))


def log(x):
    print(x.mean())


def noisy(a, b):
    x = a / (torch.abs(a) + 1)
    log(x)
    if b.sum() < 0:
        b = b * -1
    return x * b


def test_the_frames_show_real_hand_offs_with_their_counts_on_one_slide():
    a, b = torch.randn(10), torch.ones(10)
    explanation = explained(noisy, a, b).again(a, b)
    line, diagram = noisy.__code__.co_firstlineno, explanation.diagram("frames")
    branch, taken, untaken = "depends on the data", f"at_line_{line + 5}", f"at_line_{line + 4}"
    assert arrow_between(diagram, "in log: print()", "mean = x.mean()") == "calls 2×"
    assert arrow_between(diagram, "in log: print()", "sum_1 = b.sum()") == "next 2×"
    assert arrow_between(diagram, branch, taken) == "jump 2×"
    assert arrow_between(diagram, branch, untaken) == "next 0×"
    assert "a: Tensor float32[10]" in texts_in(diagram)
    width, height = size_of(diagram)
    assert width < 1200 and height < 675
    assert arrow_between(explanation.again(a, -b).diagram("frames"), branch, untaken) == "next 1×"


def test_the_rewritten_stage_shows_generated_bytecode_and_where_it_hands_off(explanation):
    diagram = explanation.diagram("rewritten")
    assert arrow_between(diagram, "UNPACK_SEQUENCE 2", "_IF_FALSE") == ""
    assert arrow_between(diagram, "_IF_FALSE", "[mul] = graph_1(x, b)") == "jump"
    assert arrow_between(diagram, "_IF_FALSE", "a copy of the original's") == "next"


def test_aten_has_the_forward_and_the_backward_graph(training):
    diagram = training.diagram("aten")
    assert {"graph_0: forward", "graph_0: backward"} <= set(texts_in(diagram))
    assert arrow_between(diagram, "aten.mm(x, weight)", "aten.tanh(mm)") == ""


def test_the_joint_graph_shows_what_is_saved_and_who_needs_it(training):
    diagram = training.diagram("joint")
    assert arrow_between(diagram, "■ saves 128 B", "aten.tanh_backward(") == ""
    assert "adds up two gradients" in texts_in(diagram)


def test_fusion_draws_each_kernel_around_its_ops_with_its_bytes(training):
    diagram, kernel = training.diagram("fusion"), training.kernels[0]
    traffic = f"numpy: reads {kernel.bytes_read} B, writes {kernel.bytes_written} B"
    clusters = ElementTree.fromstring(diagram.pipe("svg")).findall(".//{*}g[@class='cluster']")
    assert [kernel.name, traffic] in [[x.text for x in y.findall("{*}text")] for y in clusters]
    assert arrow_between(diagram, "not fused: ", "aten.tanh(mm)") == ""


def test_an_arrow_comes_from_the_kernel_that_stores_that_result():
    """Two kernels compute parts of the norm's gradient, and only one the input's."""
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8))
    explanation = explained(model, torch.randn(16, 4))
    (graph,) = explanation.graphs_at("backward")
    parts = parts_in(graph, {x.node for x in graph.wrappers[0].unfused})
    assert sum("native_layer_norm_backward" in x.nodes for x in graph.kernels) > 1
    (product,) = [op for part in parts for op in part.ops if op.node.name == "mm"]
    (maker,) = [part.kernel for part in parts if {*part.ops} & {*product.inputs}]
    assert maker.bytes_written >= 16 * 8 * 4


@pytest.fixture(scope="module")
def whole_step():
    model = nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    step(torch.randn(8, 64))
    return minidynamo.explain(step, backend="numpy")(torch.randn(8, 64))


@pytest.mark.slow
def test_an_update_folds_by_the_users_lines(whole_step):
    diagram = whole_step.diagram("graph")
    assert arrow_between(diagram, "clip_grad_norm_", "optimizer.step()") == ""
    assert not any("steps" in each for each in texts_in(diagram))
    assert "HIDDEN" not in whole_step.diagram("graph", fold=False).redacted().source


@pytest.mark.slow
def test_kernels_that_each_fill_a_piece_of_a_stack_do_not_point_at_each_other(whole_step):
    diagram = whole_step.diagram("fusion")
    pieces = "fused_linalg_vector_norm_stack"
    assert arrow_between(diagram, pieces, "fused_stack") == ""
    assert arrow_between(diagram, pieces, pieces) is None
    assert arrow_between(diagram, "aten.item(loss)", "return item") == ""


def test_the_joint_graphs_of_branches_have_their_names():
    def choose(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    explanation = minidynamo.explain(choose, backend="aten")(torch.ones(2, requires_grad=True))
    source = explanation.diagram("joint").redacted().source
    assert all(f"graph_0: {name}joint<" in source for name in ("if_true ", "if_false ", ""))
    assert "minidynamo.cond_backward" in explanation.text("joint")


def test_loops_show_each_pass_over_a_reduction():
    diagram = explained(lambda x: x.softmax(1), torch.randn(3, 5)).diagram("loops")
    texts = texts_in(diagram)
    assert {"for i0 in range(3):", "for i1 in range(5):", "pass 1", "pass 3"} <= set(texts)
    assert arrow_between(diagram, "exp(", "= sum(") == ""
    assert arrow_between(diagram, "from _softmax", "store ") == ""


def test_numpy_calls_are_drawn_and_fused():
    def distance(a, b):
        return np.sort(np.sqrt(((a - b) ** 2).sum(axis=1)))

    explanation = explained(distance, np.ones((5, 3)), np.zeros(3))
    assert arrow_between(explanation.diagram("graph"), "float64[5, 3]", ".sum(axis=1)") == ""
    assert explanation.kernels[0].name in texts_in(explanation.diagram("fusion"))
    assert arrow_between(explanation.diagram("fusion"), "np.sqrt(", "np.sort(") == ""
    assert "for i0 in range(5):" in texts_in(explanation.diagram("loops"))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = 0.5 * hidden * (1 + torch.tanh(hidden))
        return x + self.down(hidden)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(6))

    def forward(self, tokens):
        for layer in self.layers:
            tokens = layer(tokens)
        return tokens.sum()


def test_repeated_layers_fold_and_one_of_them_is_opened():
    explanation = explained(Deep(), torch.randn(2, 4))
    diagram = explanation.diagram("graph")
    assert arrow_between(diagram, "tokens", "6 × Block  ▸ A | layers[0] to layers[5]") == ""
    assert arrow_between(diagram, "norm: LayerNorm", "up: Linear") == ""
    assert "A: inside layers[0]: Block" in texts_in(diagram)
    assert "[0..5]: Block" in " ".join(texts_in(explanation.diagram("guards")))
    assert "self.layers[0..5].up.bias: Parameter float32[8]" in str(explanation)
    boxes, _ = boxes_and_arrows(explanation.diagram("graph", fold=False))
    assert sum("F.linear(" in box for box in boxes) == 12


def test_an_unrolled_loop_folds_and_so_does_a_long_line_without_any_repeat():
    def turns(x):
        for _ in range(20):
            x = x.sin() + 1
            x = x.cos()
        return x

    def growing(x):
        for length in range(200):
            x = torch.cat([x, x[:1]])
        return x

    assert any(
        x.startswith("20 × ") for x in texts_in(explained(turns, torch.ones(2)).diagram("graph"))
    )
    explanation = minidynamo.explain(growing, backend="eager")(torch.ones(2))
    boxes, _ = boxes_and_arrows(explanation.diagram("graph"))
    assert explanation.op_count == 400 and len(boxes) < 70


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
def test_every_stage_of_gpt2_is_about_the_size_of_a_slide(trains):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 12, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    with torch.set_grad_enabled(trains):
        model = transformers.GPT2LMHeadModel(config).eval()
        explanation = minidynamo.explain(model, backend="numpy")(torch.randint(50, (2, 8)))
    assert "12 × GPT2Block  ▸ A" in texts_in(explanation.diagram("graph"))
    for stage in STAGES:
        width, height = size_of(explanation.diagram(stage))
        assert width < 3000 and height < 1200, stage
    for stage in ("graph", "aten", "joint", "fusion"):
        for width, height in map(size_of, explanation.diagram(stage).panels):
            assert width < 1600 and height < 1000, stage


def test_each_panel_is_a_diagram_of_its_own_with_the_legend(training):
    forward, backward = map(texts_in, training.diagram("aten").panels)
    assert "graph_0: forward" in forward and "graph_0: forward" not in backward
    assert {*forward, *backward} == {*texts_in(training.diagram("aten"))}
    assert "input" in map(str.strip, backward)


def test_each_cache_entry_has_a_panel_of_guards(explanation):
    first, resumed = map(texts_in, explanation.diagram("guards").panels)
    assert "branch" in first and "x" in resumed and "x" not in first


def test_the_pieces_of_a_backward_pass_are_numbered():
    a, b = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    explanation = explained(lambda a, b: (a.sin(), b.cos()), a, b)
    for stage in ("aten", "fusion"):
        assert "graph_0: backward, 2 of 2" in texts_in(explanation.diagram(stage))


def test_a_recompile_does_not_look_like_a_loop(explanation):
    explanation.again(torch.randn(10).double(), torch.ones(10))
    assert "  → truediv" in texts_in(explanation.diagram("bytecode"))


def test_the_frames_tell_which_calls_raised():
    compiled = minidynamo.compile(lambda x, at: x[at] + 1)
    with minidynamo.watch() as calls, pytest.raises(IndexError):
        for at in (0, 1, 9):
            compiled(torch.ones(2), torch.tensor([at]))
    assert "  ran 3×, raised 1×" in texts_in(calls.diagram("frames"))


@pytest.mark.parametrize("stage", STAGES)
def test_it_is_a_digraph_with_a_legend_and_links_to_the_source(training, stage):
    diagram = training.diagram(stage)
    assert isinstance(diagram, graphviz.Digraph)
    svg = diagram._repr_mimebundle_()["image/svg+xml"].replace("&#45;", "-")
    assert diagram.body[-1].count("bgcolor") >= 2
    assert line_class(Location(__file__, 0, "")).removesuffix("0") in svg
    assert all(name.startswith(stage) for name in re.findall(r' id="(.*?)"', svg))


def test_a_stage_that_was_not_reached_says_so(explanation):
    assert texts_in(explanation.diagram("joint")) == ["nothing reached the stage joint"]


@pytest.mark.parametrize(
    "suffix, start", [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph")]
)
def test_it_saves_in_the_format_of_the_suffix(explanation, suffix, start, tmp_path):
    path = tmp_path / "new földer" / f"picture.{suffix}"
    assert explanation.diagram("frames").save(path) == str(path)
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


KEY = "</script>{é}&lt;\\N]'"


def größe(x, é):
    y = x * é["</script>{é}&lt;\\N]'"]
    minidynamo.graph_break()
    return y.sin()


@pytest.fixture(scope="module")
def hostile():
    return explained(größe, torch.ones(2, requires_grad=True), {KEY: 2})


@pytest.mark.parametrize("stage", STAGES)
def test_the_users_text_appears_literally(hostile, stage):
    for fold in (True, False):
        text = " ".join(texts_in(hostile.diagram(stage, fold=fold)))
        assert ("fused_mul" if stage == "loops" else "größe") in text
        assert repr(KEY) in text or stage in ("rewritten", "loops")
    assert f"é[{KEY!r}] == 2" in str(hostile) and repr(KEY) in hostile.text("trace")


@pytest.mark.parametrize("stage", ["bytecode", "frames", "graph", "aten", "joint", "fusion"])
def test_unfolded_a_long_line_appears_whole(stage):
    def long(x):
        return x.sin()  # </script>  "quotes" {braces} \N \\ &lt; é, and so on to the very end.

    explanation = explained(long, torch.ones(2, requires_grad=True))
    line = inspect.getsourcelines(long)[0][1].strip()
    assert any(line in text for text in texts_in(explanation.diagram(stage, fold=False)))
    assert not any(line in text for text in texts_in(explanation.diagram(stage)))


def test_a_loop_with_a_break_an_exception_and_a_call_without_tensors_can_be_drawn():
    def loop(x):
        for turn in range(3):
            try:
                x = x + turn
                minidynamo.graph_break()
            except ValueError:
                x = -x
        return x

    looping, empty = explained(loop, torch.ones(2)), minidynamo.explain(lambda: 1)()
    width, height = size_of(looping.diagram("bytecode"))
    assert width < 2 * height
    for stage in STAGES[:5]:
        assert any("resume_loop" in text for text in texts_in(looping.diagram(stage)))
        assert any("<lambda>" in text for text in texts_in(empty.diagram(stage)))
    assert arrow_between(looping.diagram("frames"), "graph_break()", "never") == "exception 0×"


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
    print(stage == "timing" or explanation.text(stage))
for stage in minidynamo.views.explanation.DIAGRAMS:
    print(explanation.diagram(stage).pipe("svg", encoding="utf-8"))
assert "sympy" not in sys.modules and "torch._dynamo" not in sys.modules
"""


@pytest.mark.slow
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
