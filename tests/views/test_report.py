"""The report, driven in headless Chromium."""

import re
import runpy

import numpy as np
import pytest
import torch
from browsing import click_row, data_in, marked, names_in, press, saved, tab_of, texts

import minidynamo
from minidynamo.views.diagrams import DIAGRAMS

SCALE = 2
HOSTILE = """</script><img src=x onerror=alert(1)> <!-- "q" {{page.js}} \\N \\1 &amp; é中\u2028"""


def normalize(x):
    return (x - x.mean()) * SCALE


def toy(a, b, power=2):
    x = torch.abs(a) + 1
    x = normalize(x) ** power
    if b.sum() < 0:
        b = b * -1
    return x * b


def with_a_layer(layer, x):
    y = layer(x)
    return y.tanh() * 3


@pytest.fixture(scope="module")
def explanation():
    a, b = torch.ones(4, 8), torch.ones(8)
    explanation = minidynamo.explain(toy, backend="numpy")(a, b).again(a, b).again(a, b)
    return explanation.again(a, -b).again(a.double(), b)


@pytest.fixture(scope="module")
def report(explanation, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "new folder" / "toy é.html"
    assert explanation.save(path) == str(path)
    return path


def test_the_page_refers_to_no_other_file(report):
    page = re.sub(r'id="data">.*?</script>', "", report.read_text(encoding="utf-8"))
    assert not re.search(r"\{\{|https?:|src=|<link|url\(|@import", page)


def test_only_the_functions_that_were_compiled_are_given_away(report):
    rows = [row for section in data_in(report)["views"]["lines"] for row in section["rows"]]
    definitions = [row["text"] for row in rows if row["text"].startswith("def ")]
    assert definitions == ["def normalize(x):", "def toy(a, b, power=2):"]


def test_the_overview(visit, report, explanation):
    page = visit(report)
    (card,) = texts(page, "#breaks article")
    assert explanation.break_reasons[0].remedy in card and "if b.sum() < 0:" in card
    first = "#recompiles article:first-of-type"
    assert texts(page, f"{first} :is(del, ins)") == ["torch.float32", "torch.float64"]
    assert "a.dtype == torch.float32" in texts(page, f"{first} .guard")[0]
    assert len(texts(page, "#recompiles article")) == len(explanation.recompiles) == 2
    assert {"tracing", "lowering", "code generation"} <= set(texts(page, "#phases th"))
    calls = ["Call 1: toy", "Calls 2 to 3: toy", "Call 4: toy", "Call 5: toy"]
    assert texts(page, "#calls summary") == calls
    assert texts(page, "#calls article:nth-of-type(3) .badge") == ["hit", "break", "compiled"]
    assert texts(page, "#calls article:nth-of-type(4) .badge")[:2] == ["missed", "compiled"]
    page.locator("#breaks .line-link").click()
    assert (tab_of(page), marked(page, "source")) == ("stages", ["if b.sum() < 0:"])


@pytest.mark.slow
def test_a_line_marks_what_it_became(visit, report):
    page = visit(report, "stages")
    page.select_option("#entry", "0")
    click_row(page, "source", "** power")
    assert "OPERATOR pow" in marked(page, "bytecode")
    assert "LOAD_GLOBAL torch" not in marked(page, "bytecode")
    assert marked(page, "guards") == ["power == 2"]
    assert marked(page, "graph") == ["pow_1: float32[4, 8] = mul ** 2"]
    assert any(each.startswith("np.") for each in marked(page, "kernels"))
    assert not any("np.abs" in each for each in marked(page, "kernels"))
    assert marked(page, "guards", "related") == ["SCALE == 2"]
    assert names_in(marked(page, "graph", "related")) == ["mean", "sub", "mul"]
    page.get_by_role("button", name="ATen").click()
    assert ["aten.pow" in each for each in marked(page, "graph")] == [True]
    page.get_by_role("button", name="loops").click()
    assert marked(page, "kernels")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pane", "text", "line"),
    [
        ("bytecode", "LOAD_ATTR sum", "if b.sum() < 0:"),
        ("guards", "SCALE == 2", "return (x - x.mean()) * SCALE"),
        ("graph", "b * -1", "b = b * -1"),
        ("kernels", "np.abs", "x = torch.abs(a) + 1"),
    ],
)
def test_a_row_marks_the_line_that_it_came_from(visit, report, pane, text, line):
    page = visit(report, "stages")
    click_row(page, pane, text)
    assert marked(page, "source") == [line]
    callers = ["x = normalize(x) ** power"] * ("SCALE" in line)
    assert marked(page, "source", "related") == callers
    assert all(marked(page, other) for other in ("bytecode", "graph", "kernels"))


@pytest.mark.slow
def test_selecting_by_keyboard(visit, report):
    page = visit(report)
    press(page, "2 ArrowDown ArrowDown")
    assert marked(page, "source") == ["return (x - x.mean()) * SCALE"]
    press(page, "ArrowRight ArrowRight")
    assert marked(page, "guards", "chosen") == ["SCALE == 2"]
    press(page, "Enter")
    assert tab_of(page) == "stepper"
    assert "SCALE == 2" in texts(page, "#now-guards .new")
    press(page, "2 Escape")
    assert texts(page, "#panes .linked") == []


@pytest.mark.slow
def test_the_stepper_shows_the_steps_that_python_gives(visit, report, explanation):
    page = visit(report, "stepper")
    steps = [step for step in explanation.steps if step.frame == "toy"]
    steps = [step for index, step in enumerate(steps) if step.number == index]
    read = """() => ["#narration code", "#now-stack code", "#now-locals code", "#now-graph .row",
        "#now-guards .row", "#now-source .linked code"].map(
            (each) => [...document.querySelectorAll(each)].map((it) => it.textContent.trim()))"""
    shown = []
    for step in steps:
        shown.append(page.evaluate(read))
        instruction, stack, values, nodes, guards, line = shown[-1]
        assert (instruction, line) == ([str(step.instruction)], [step.location.source])
        assert (stack[::-1], values) == (list(step.stack), list(step.locals.values()))
        assert len(nodes) == sum(len(each.nodes) for each in steps[: step.number])
        assert len(guards) == sum(len(each.guards) for each in steps[: step.number])
        page.keyboard.press("ArrowRight")
    assert "Graph break: a branch depends on the data" in texts(page, "#narration")[0]
    assert texts(page, "#now-graph .row")[-1].startswith("return (")
    for before in shown[::-1][:12]:
        page.keyboard.press("ArrowLeft")
        assert page.evaluate(read) == before


@pytest.mark.slow
def test_stepping_into_over_and_out(visit, report, explanation):
    call = next(step.caller for step in explanation.steps if step.depth)
    page = visit(report, f"stepper/{call.number}")
    assert press(page, "ArrowDown") == "LOAD_FAST power"
    assert names_in(texts(page, "#now-graph .new")) == ["mean", "sub", "mul"]
    assert press(page, "ArrowUp") == "CALL 1"
    press(page, "ArrowRight")
    assert texts(page, "#now-calls code") == ["normalize", "toy"]
    press(page, "n")
    assert texts(page, "#now-graph .new") == ["mean: float32[] = add.mean()"]
    press(page, "g")
    assert any("SCALE" in each for each in texts(page, "#now-guards .new"))
    assert press(page, "o") == "LOAD_FAST power"
    assert press(page, "l") == "LOAD_FAST b"
    assert press(page, "Home ArrowLeft") == str(explanation.steps[0].instruction)
    page.get_by_role("button", name="→ Step").click()
    assert texts(page, "#position") == ["step 1"]
    page.wait_for_url("**#stepper/1")
    last = explanation.steps[-1]
    page = visit(report, f"stepper/{last.number}")
    assert texts(page, "#position") == [f"step {last.number}"]
    page.keyboard.press("End")
    page.keyboard.press("ArrowRight")
    assert "The function has returned" in texts(page, "#narration")[0]


@pytest.mark.slow
def test_skipping_library_code_and_the_backward_pass(visit, tmp_path):
    record = minidynamo.explain(with_a_layer, backend="numpy")(torch.nn.Linear(3, 3), torch.ones(3))
    call = next(step.caller for step in record.steps if step.in_library)
    page = visit(saved(record, tmp_path), f"stepper/{call.number}")
    assert press(page, "ArrowRight") == "STORE_FAST y"
    assert "F.linear" in texts(page, "#now-graph .new")[-1]
    press(page, "s ArrowLeft")
    assert texts(page, "#now-source small") == ["module.py, library code"]
    assert press(page, "s") == "STORE_FAST y"
    press(page, "2")
    click_row(page, "source", "tanh")
    page.get_by_role("button", name="joint").click()
    assert any(each.endswith("# backward") for each in marked(page, "graph"))
    assert any("backward" in each for each in texts(page, "#pane-kernels section:has(.linked) h3"))


@pytest.mark.slow
def test_the_diagrams(visit, report):
    page = visit(report, "diagrams/graph")
    assert texts(page, "#stage-names button") == list(DIAGRAMS)
    page.locator("#canvas .node", has_text="** 2").first.click()
    assert "** power" in texts(page, "#picked")[0]
    width = page.locator("#canvas svg").bounding_box()["width"]
    press(page, "+")
    assert page.locator("#canvas svg").bounding_box()["width"] == pytest.approx(width * 1.25, abs=1)
    with page.expect_download() as download:
        page.locator("#download").click()
    assert "** 2" in download.value.path().read_text(encoding="utf-8")
    seen = set()
    for _ in DIAGRAMS:
        press(page, "]")
        seen.update(texts(page, "#canvas svg"))
    assert len(seen) == len(DIAGRAMS)
    press(page, "2")
    assert marked(page, "source") == ["x = normalize(x) ** power"]


def test_hostile_text_appears_literally(visit, tmp_path):
    text = HOSTILE.removesuffix("\u2028")
    script = tmp_path / "é & {{data}}.py"
    line = f"y = x * len(clé) + table[{HOSTILE!r}]  # {text}"
    source = f"def größe(x, clé, table):\n    {line}\n    print(end=clé)\n    return y\n"
    script.write_text(source, encoding="utf-8")
    function, x = runpy.run_path(str(script))["größe"], torch.ones(3)
    record = minidynamo.explain(function, backend="numpy")(x, "</script>", {HOSTILE: 1})
    record.again(x, "<b>\\é", {HOSTILE: 1})
    record.save(tmp_path / "report.html", reveal=True)
    page = visit(tmp_path / "report.html")
    assert texts(page, "#name") == [f"größe ({script.name}:1)"]
    assert texts(page, "#recompiles :is(del, ins)")[:2] == ["'</script>'", repr("<b>\\é")]
    press(page, "2")
    click_row(page, "source", "table[")
    assert marked(page, "source") == [line]
    assert any(repr(HOSTILE) in each for each in marked(page, "guards"))
    assert any("</script><img src=x" in each for each in marked(page, "kernels"))
    press(page, "3 l")
    assert line in texts(page, "#now-source code")
    assert any("</script>" in each for each in texts(page, "#now-locals code"))
    press(page, "4")
    assert "</script>" in texts(page, "#canvas svg")[0]
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2


@pytest.mark.slow
def test_a_watch_of_code_that_was_compiled_before(visit, tmp_path):
    compiled, a, b = minidynamo.compile(toy, backend="numpy"), torch.ones(4, 8), torch.ones(8)
    compiled(a, b)
    with minidynamo.watch() as record:
        for _ in range(50):
            compiled(a, b)
    page = visit(saved(record, tmp_path))
    assert texts(page, "#calls summary") == ["Calls 1 to 50: toy"]
    press(page, "2")
    click_row(page, "source", "torch.abs")
    assert all(marked(page, pane) for pane in ("guards", "graph", "kernels"))
    page.keyboard.press("3")
    page.keyboard.press("ArrowRight")
    assert texts(page, "#stepper") == ["Nothing was traced in this record."]


def on_arrays(x):
    return np.exp(x) * 2 + 1


@pytest.mark.slow
@pytest.mark.needs("codegen.c")
def test_numpy_calls_are_linked_too(visit, tmp_path):
    record = minidynamo.explain(on_arrays, backend="c")(np.ones(5))
    page = visit(saved(record, tmp_path), "stages")
    click_row(page, "source", "np.exp")
    assert any("exp(" in each for each in marked(page, "graph"))
    assert any("exp(" in each for each in marked(page, "kernels"))


def nothing():
    with minidynamo.watch() as record:
        return record


def a_library_module():
    return minidynamo.explain(torch.nn.Linear(3, 3))(torch.ones(3))


def no_source():
    return minidynamo.explain(eval("lambda x: x + 1 if x.sum() else x"))(torch.ones(3))


def an_exception():
    with minidynamo.watch() as record, pytest.raises(IndexError):
        minidynamo.compile(lambda x: (x + 1)[7])(torch.ones(3))
    return record


@pytest.mark.slow
@pytest.mark.parametrize("make", [nothing, a_library_module, no_source, an_exception])
def test_every_tab_copes(visit, tmp_path, make):
    page = visit(saved(make(), tmp_path))
    for number, name in enumerate(["overview", "stages", "stepper", "diagrams"], 1):
        for key in f"{number} ArrowDown ArrowRight n o g l End ArrowUp Home".split():
            page.keyboard.press(key)
        assert tab_of(page) == name
        words = texts(page, f"#{name} :is(h2, h3, p, output, .gutter, .badge, .place)")
        assert not re.search(r"undefined|null|NaN", " ".join(words))
