"""The report of a real model and of a training step: finding a layer, and the backward pass."""

import re

import pytest
import torch
from browsing import click_row, data_in, focused, is_in_sight, marked, press, saved, tab_of, texts
from torch.utils.checkpoint import checkpoint

import minidynamo

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """Twelve layers. Their width changes only some digits of the report."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=12, n_embd=128, n_head=4, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        record = minidynamo.explain(model, backend="numpy")(torch.randint(50257, (1, 32)))
    return saved(record, tmp_path_factory.mktemp("gpt2"))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(16)
        self.up, self.down = torch.nn.Linear(16, 32), torch.nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        return x + self.down(hidden * hidden.sigmoid())


def loss_of(model, x):
    error = model(x) - x
    return (error - error.mean(0)).square().mean()


@pytest.fixture(scope="module")
def step():
    model = torch.nn.Sequential(Block(), Block(), Block())
    return minidynamo.explain(loss_of, backend="numpy")(model, torch.randn(8, 16))


@pytest.fixture(scope="module")
def training(step, tmp_path_factory):
    return saved(step, tmp_path_factory.mktemp("training"))


def choose(page, name):
    page.locator("#tree button:visible", has=page.get_by_text(name, exact=True)).click()


def layers_in(rows):
    return {int(each) for row in rows for each in re.findall(r"(?:\bh\[|_h_|\bh_)(\d+)", row)}


def picture(page, words):
    """The text of the diagram, once it has these words."""
    page.locator("#canvas svg", has_text=words).wait_for(timeout=10_000)
    return texts(page, "#canvas svg")[0]


def test_the_report_of_twelve_layers_is_under_five_megabytes(gpt2):
    assert gpt2.stat().st_size < 5_000_000
    drawn = data_in(gpt2)["pictures"]
    for stage in ("graph", "guards", "aten", "fusion", "loops"):
        assert {f"transformer.h[{layer}]" for layer in range(12)} <= drawn[stage].keys()


def test_a_layer_with_its_ops_guards_and_kernels_is_two_clicks_away(visit, gpt2):
    page = visit(gpt2)
    choose(page, "h[7]")
    choose(page, "mlp")
    assert tab_of(page) == "stages" and page.url.endswith("#stages?module=transformer.h[7].mlp")
    for pane in ("guards", "graph", "kernels"):
        assert layers_in(texts(page, f"#pane-{pane} .row code")) == {7}, pane
    assert "GPT2MLP.forward" in texts(page, "#pane-bytecode h3 code")
    assert "GPT2Attention.forward" not in texts(page, "#pane-bytecode h3 code")
    assert not any("c_attn" in row for row in texts(page, "#pane-source .row"))
    click_row(page, "source", "torch.tanh")
    assert sum("torch.tanh(" in row for row in marked(page, "graph")) == 1
    assert sum(row.startswith("np.tanh") for row in marked(page, "kernels")) == 1
    press(page, "Enter n")
    assert layers_in(texts(page, "#now-graph .row, #now-guards .row")) == {7}


def test_no_guard_is_cut_off_before_the_number_of_its_layer(visit, gpt2):
    page = visit(gpt2, "stages?guards=all", (1024, 768))
    click_row(page, "guards", "h[11].mlp.c_proj.weight")
    page = visit(gpt2, page.url.partition("#")[2], (1024, 768))  # It is 4,000 rows down.
    for _ in range(10):  # It scrolls again as the rows above get their heights.
        page.evaluate("new Promise(requestAnimationFrame)")
    assert is_in_sight(page, "#pane-guards .chosen")
    row = page.locator("#pane-guards .chosen code")
    assert "_modules" not in row.text_content()
    assert row.evaluate("(it) => it.scrollWidth <= it.clientWidth")
    assert page.locator("#pane-guards .row:not(.linked) code").first.evaluate(
        "(it) => getComputedStyle(it).whiteSpace === 'pre-wrap'"
    )


def test_the_search_finds_modules_and_rows(visit, gpt2):
    page = visit(gpt2, size=(600, 800))
    press(page, "/")
    page.keyboard.insert_text("H[11].attn.c_")
    found = ["transformer.h[11].attn.c_attn", "transformer.h[11].attn.c_proj"]
    assert texts(page, "#tree button:visible code") == found
    assert layers_in(texts(page, "#pane-guards .row")) == {11}
    assert sum("addmm(" in row for row in texts(page, "#pane-graph .row")) == 2
    press(page, "Enter")
    assert texts(page, "#modules code") == found[:1]
    assert sum("addmm(" in row for row in texts(page, "#pane-graph .row")) == 1
    page.locator("#everything").click()
    page.fill("#search", "torch.tanh(")
    assert len(texts(page, "#pane-graph .row")) == 12
    assert len(texts(page, "#pane-source .found")) == 1
    press(page, "Escape")
    assert len(texts(page, "#pane-graph .row")) > 500


def test_a_layer_opens_at_its_forward(visit, gpt2):
    page = visit(gpt2, "stages?module=transformer.h[7].attn", (1024, 768))
    assert is_in_sight(page, "#pane-source .row:has-text('is_cross_attention = ')")


def test_the_tree_by_keyboard(visit, gpt2):
    page = visit(gpt2, "stages", (1024, 768))
    press(page, "m" + " ArrowDown" * 6 + " Enter")
    assert (texts(page, "#modules code"), focused(page)) == (["transformer.h[1]"], "tree")
    press(page, "m")
    assert not page.locator("#tree").is_visible() and focused(page) == "pane-source"


def test_any_layer_opens_in_the_diagrams(visit, gpt2):
    page = visit(gpt2, "diagrams/graph")
    choose(page, "h[9]")
    assert "h[0]" not in picture(page, "inside transformer.h[9]")
    page.locator("#canvas .node", has_text="GPT2Attention").dblclick()
    assert "c_attn" in picture(page, "inside transformer.h[9].attn")
    choose(page, "c_proj")  # It is too small for a diagram of its own.
    assert ["c_proj" in each for each in texts(page, "#canvas .node[tabindex]:not(.faint)")] == [
        True
    ]
    page.go_back()
    page.go_back()
    page.get_by_role("button", name="fusion").click()
    assert "fused_mul_pow_add_tanh" in picture(page, "library call")


def test_a_box_selects_all_its_lines(visit, gpt2):
    page = visit(gpt2, "diagrams/graph")
    page.locator("#canvas .node", has_text="attn: GPT2Attention").click()
    page.locator("#picked button").click()
    lines = "\n".join(marked(page, "source"))
    assert all(each in lines for each in (".split(", "attention(", "resid_dropout"))
    assert "self.mlp(" not in lines
    assert not any("tanh" in each for each in texts(page, "#pane-graph :is(.linked, .related)"))


def through_each(layers, x):
    for layer in layers.values():
        x = layer(x)
    return x.exp()


def test_the_name_of_a_module_is_text_and_may_be_hidden(visit, tmp_path):
    name = "".join(reversed(">xqzwvk=crs gmi<"))
    layers = torch.nn.ModuleDict({name: Block(), "last": Block()})
    record = minidynamo.explain(through_each, backend="numpy")(layers, torch.ones(2, 16))
    for reveal in (False, True):
        record.save(tmp_path / "report.html", reveal=reveal)
        page = visit(tmp_path / "report.html", "diagrams/graph")
        page.locator("#tree button").first.click()
        words = picture(page, "inside layers") + texts(page, "#tree")[0] + page.url
        assert (name in words, "kvwzqx" in words, page.locator("img").count()) == (
            reveal,
            reveal,
            0,
        )
        press(page, "2")
        assert sum("tanh()" in row for row in texts(page, "#pane-graph .row")) == 1
        assert any("up.weight" in row for row in texts(page, "#pane-guards .row"))


@pytest.fixture(scope="module")
def sequential(tmp_path_factory):
    model = torch.nn.Sequential(Block(), torch.nn.ReLU(), Block())
    with torch.no_grad():
        record = minidynamo.explain(model, backend="numpy")(torch.randn(8, 16))
    return saved(record, tmp_path_factory.mktemp("sequential"))


def test_a_line_that_only_calls_selects_what_it_called(visit, sequential):
    page = visit(sequential, "stages")
    click_row(page, "source", "input = module(input)")
    for pane, op in (
        ("graph", "tanh"),
        ("graph", "relu"),
        ("kernels", "np.tanh"),
        ("guards", "up."),
    ):
        assert any(op in row for row in marked(page, pane, "related")), (pane, op)


@pytest.mark.parametrize(("pane", "row"), [("source", "input = module(input)"), ("graph", "relu(")])
def test_step_there_from_a_row_of_a_library(visit, sequential, pane, row):
    page = visit(sequential, "stages")
    click_row(page, pane, row)
    line = marked(page, "source")
    press(page, "Enter")
    assert texts(page, "#now-source .linked code") == line
    assert not page.locator("#skip").is_checked()


@pytest.mark.needs("autograd")
def test_the_overview_tells_of_the_backward_pass(visit, training, step):
    page = visit(training)
    (card,) = texts(page, "#training article > p")
    kept = [each for each in step.saved_tensors if not each.is_input]
    assert f"{len(kept)} tensors of {step.saved_bytes / 1000:.3g} kB" in card
    assert sum(map(int, re.findall(r"(\d+) kernels", card))) == len(step.kernels)
    page.locator("#training .more").click()
    assert (
        {f"{x.name}: {x.description}" for x in kept}
        >= {*texts(page, "#training .saved p")}
        != set()
    )
    page.locator("#training .line-link").first.click()
    assert marked(page, "source") == ["hidden = self.up(self.norm(x)).tanh()"]


@pytest.mark.needs("autograd")
def test_why_kernels_stayed_apart(visit, training, step):
    page = visit(training, "stages")
    reasons = {each.reason for kernel in step.kernels for each in kernel.refusals}
    for kernel in step.kernels:
        heading = page.get_by_text(kernel.name, exact=True)
        told = " ".join(texts(page.locator("#pane-kernels section", has=heading), ".why"))
        assert all(each.node in told and each.reason in told for each in kernel.refusals)
    assert len(reasons) > 1


@pytest.mark.needs("autograd")
def test_a_box_of_the_backward_pass_opens(visit, training):
    page = visit(training, "diagrams/joint")
    page.locator("#canvas .node", has_text="3 \N{MULTIPLICATION SIGN} Block").last.dblclick()
    assert "backward" in picture(page, "inside model[")
    choose(page, "[1]")
    picture(page, "inside model[1]")
    page.get_by_role("button", name="Unfold").click()
    assert picture(page, "sigmoid_backward(").count("tanh_backward(") == 1


@pytest.mark.needs("autograd")
def test_a_step_with_checkpoints_and_an_optimizer_opens_and_unfolds(tmp_path):
    model = torch.nn.Sequential(Block(), Block())
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        x.square().mean().backward()
        optimizer.step()

    record = minidynamo.explain(step, backend="numpy")(torch.randn(8, 16))
    joint = data_in(saved(record, tmp_path))["pictures"]["joint"]
    assert record.op_count > 100 and len(joint[""]) == len(joint["model[1]"]) == 2


def test_the_ops_of_a_comprehension_are_counted_once(visit, tmp_path):
    def halves(x):
        return tuple(each.sin() for each in (x, x))

    page = visit(saved(minidynamo.explain(halves)(torch.ones(2)), tmp_path), "stages")
    assert texts(page, "#pane-source .badge") == ["2 ops"]


def test_a_long_name_wraps_between_its_words(visit, gpt2):
    page = visit(gpt2, "stages?module=transformer.h[7].attn.c_attn")
    name = page.locator("#pane-graph .row code", has_text="c_attn_weight").first
    assert re.search("attn_<wbr.*?>weight", name.inner_html())


def chain(x):
    for turn in range(12):
        x = (x * turn).sin() if turn % 5 else x.tanh()
    return x.sum()


@pytest.mark.needs("autograd")
def test_a_backward_box_without_modules_unfolds(visit, tmp_path):
    record = minidynamo.explain(chain, backend="numpy")(torch.ones(4, requires_grad=True))
    page = visit(saved(record, tmp_path), "diagrams/joint")
    assert texts(page, "#canvas svg")[0].count("aten.cos(") < 9
    page.locator("#canvas .node", has_text="cos").first.dblclick()
    assert picture(page, "cos_8 = ").count("aten.cos(") == 9
