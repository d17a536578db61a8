"""The report as a page like any other: address, Back, the keyboard, small screens, notebooks."""

import re

import pytest
import torch
from browsing import click_row, focused, is_in_sight, marked, press, saved, tab_of, texts

import minidynamo

pytestmark = pytest.mark.slow

PHONE, PROJECTOR = (600, 800), (1024, 768)


def log(x):
    print("mean:", x.mean())


def scale(layer, a, b):
    x = a / (torch.abs(a) + 1)
    log(x)
    if b.sum() < 0:
        b = b * -1
    y = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    return layer(y) * b


@pytest.fixture(scope="module")
def explanation():
    layer, a, b = torch.nn.Linear(8, 8), torch.ones(1, 1, 4, 8), torch.ones(8)
    with torch.no_grad():
        explanation = minidynamo.explain(scale, backend="numpy")(layer, a, b)
        return explanation.again(layer, a[:, :, :3], -b)


@pytest.fixture(scope="module")
def report(explanation, tmp_path_factory):
    return saved(explanation, tmp_path_factory.mktemp("report"))


def choose_entry(page, words):
    (label,) = [each for each in texts(page, "#entry option") if re.fullmatch(words, each)]
    page.select_option("#entry", label=label)
    return label


def step_there(page):
    page.locator("#step-there").click()
    return texts(page, "#narration")[0]


def test_every_op_of_a_line_is_lit_in_the_kernels(visit, report):
    page = visit(report, "stages?entry=0")
    click_row(page, "source", "torch.abs")
    assert all(any(op in row for row in marked(page, "kernels")) for op in ("np.abs", "np.divide"))
    page.select_option("#entry", "")
    click_row(page, "source", "scaled_dot_product")
    assert any("attention_for_cpu(" in row for row in marked(page, "kernels"))


def test_a_break_shows_its_stack_and_locals(visit, report):
    page = visit(report, "stages")
    click_row(page, "bytecode", "POP_JUMP_IF")
    assert step_there(page).startswith("Graph break: a branch depends on the data")
    assert texts(page, "#now-stack code") == ["lt: bool[]"]
    assert {"x", "b", "layer"} <= set(texts(page, "#now-locals b"))


def test_step_there_from_the_line_of_a_break(visit, report):
    page = visit(report)
    page.locator("#breaks .line-link", has_text="b.sum()").click()
    assert step_there(page).startswith("Graph break: a branch")


@pytest.mark.parametrize(("pane", "text"), [("source", "torch.abs"), ("bytecode", "truediv")])
def test_step_there_keeps_to_the_chosen_entry(visit, report, pane, text):
    page = visit(report, "stages")
    label = choose_entry(page, r"scale \(.*\), entry 1")
    click_row(page, pane, text)
    step_there(page)
    assert texts(page, "#now-calls small") == [f"in {label}"]
    assert texts(page, "#now-source .linked code") == ["x = a / (torch.abs(a) + 1)"]


def test_step_there_from_a_kernel_finds_the_very_op(visit, report):
    page = visit(report, "stages")
    click_row(page, "kernels", "np.divide")
    step_there(page)
    assert [each.partition(":")[0] for each in texts(page, "#now-graph .new")] == ["truediv"]


def test_a_step_in_a_library_opens_at_that_step(visit, report, explanation):
    number = next(step.number for step in explanation.steps if step.in_library) + 3
    page = visit(report, f"stepper/{number}")
    assert texts(page, "#position") == [f"step {number}"]
    assert not page.locator("#skip").is_checked()


def test_back_and_forward_go_through_the_places(visit, report):
    page = visit(report)
    press(page, "2")
    click_row(page, "source", "torch.abs")
    click_row(page, "source", "b * -1")
    press(page, "Enter ArrowRight ArrowRight")
    position = texts(page, "#position")
    press(page, "4")
    page.go_back()
    assert (tab_of(page), texts(page, "#position")) == ("stepper", position)
    page.go_back()  # Single steps are no places of their own.
    assert (tab_of(page), marked(page, "source")) == ("stages", ["b = b * -1"])
    page.go_back()
    assert marked(page, "source") == ["x = a / (torch.abs(a) + 1)"]
    page.go_back()
    page.go_back()
    assert tab_of(page) == "overview"
    page.go_forward()
    assert (tab_of(page), marked(page, "source")) == ("stages", [])


def test_the_address_holds_the_whole_state(visit, report):
    page = visit(report, "stages")
    choose_entry(page, r"scale \(.*\), entry 1")
    page.get_by_role("button", name="ATen").click()
    click_row(page, "graph", "aten.div")
    press(page, "Enter s ArrowLeft 2")
    assert re.search(
        r"#stages\?entry=\d+&line=test_report_navigation.py:\d+&.*library=on", page.url
    )

    def look():
        stages = page.locator("#stages").inner_html(), page.input_value("#entry")
        press(page, "3")
        return stages, texts(page, "#position, #narration"), page.locator("#skip").is_checked()

    address, before = page.url.partition("#")[2], look()
    page = visit(report, address)
    assert look() == before


@pytest.mark.parametrize(
    "fragment",
    [
        "nowhere",
        "stepper/99999",
        "diagrams/constructor",
        "stages?entry=77&line=a.py:1&row=x&graph=%",
    ],
)
def test_an_address_that_names_nothing(visit, report, fragment):
    page = visit(report, f"{fragment}&module=none" if "?" in fragment else fragment)
    assert page.locator("main:visible :is(.row, article, svg)").count() > 0


def test_the_entry_list_keeps_the_focus(visit, report):
    for tab in ("stages", "stepper"):
        page = visit(report, tab)
        page.locator("#entry").focus()
        press(page, "ArrowDown ArrowDown ArrowDown")
        assert (page.input_value("#entry"), focused(page)) == ("2", "entry")


def test_enter_does_not_stay_with_the_tab_button(visit, report):
    page = visit(report)
    page.get_by_role("tab", name="Stages").focus()
    press(page, "Enter ArrowDown ArrowDown Enter")
    assert tab_of(page) == "stepper"


def test_the_arrows_move_in_the_pane_that_has_the_focus(visit, report):
    page = visit(report, "stages?entry=0&guards=all")
    page.locator("#pane-guards > div").focus()
    press(page, "ArrowDown ArrowDown")
    assert marked(page, "guards", "chosen") == texts(page, "#pane-guards .row code")[1:2]
    press(page, "ArrowLeft")
    assert focused(page) == "pane-bytecode"


def test_a_diagram_by_keyboard(visit, report):
    page = visit(report, size=PROJECTOR)
    press(page, "4 + + ArrowDown ArrowRight")
    assert focused(page) == "canvas"
    assert page.locator("#canvas").evaluate("(it) => it.scrollTop > 0 && it.scrollLeft > 0")
    press(page, "Tab")
    assert page.locator("#canvas .node.linked:focus").count() == 1
    press(page, "2")
    assert marked(page, "source")


def test_a_narrow_screen_keeps_the_selection_in_sight(visit, report):
    page = visit(report, "stages", PHONE)
    click_row(page, "source", "torch.abs")
    for pane in ("bytecode", "guards", "graph", "kernels"):
        press(page, "ArrowRight")
        assert is_in_sight(page, f"#pane-{pane} .chosen") and is_in_sight(
            page, "#pane-source .linked"
        )
    page.locator("#pane-guards h2").click(position={"x": 30, "y": 12})
    assert is_in_sight(page, "#pane-guards .linked")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE[0]


def test_a_narrow_stepper_shows_its_buttons_with_their_effect(visit, report):
    page = visit(report, "stepper", PHONE)
    page.get_by_role("button", name="Node").click()
    effects = (
        "#now-source .linked",
        "#now-bytecode .linked",
        "#now-stack .slot",
        "#now-locals .local",
    )
    for each in ("[data-key=n]", *effects, "#now-graph .new:last-child", "#now-guards h2"):
        assert is_in_sight(page, each), each


def test_a_projector_can_read_every_diagram(visit, report):
    page = visit(report, "diagrams", PROJECTOR)
    picture, canvas = (page.locator(each).bounding_box() for each in ("#canvas svg", "#canvas"))
    assert picture["height"] > 0.6 * canvas["height"] and picture["width"] > 0.6 * canvas["width"]
    pixels = "(all) => all.map((it) => it.getAttribute('font-size') * it.getScreenCTM().a)"
    for _ in texts(page, "#stage-names button"):
        assert min(page.locator("#canvas text").evaluate_all(pixels)) >= 10.9
        press(page, "]")


CONTRASTS = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (it) => (it <= 10 ? it / 3294 : ((it / 255 + 0.055) / 1.055) ** 2.4);
  const light = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const ground = (it) => {
    const colour = channels(getComputedStyle(it).backgroundColor);
    return colour[3] === 0 ? ground(it.parentElement) : colour;
  };
  return [...document.querySelectorAll("body *:not(svg *, :disabled, :disabled *)")]
    .filter((it) => it.checkVisibility() && [...it.childNodes].some((x) => x.data?.trim()))
    .map((it) => {
      const [ink, paper] = [light(channels(getComputedStyle(it).color)), light(ground(it))];
      return [Math.max(ink / paper, paper / ink), `${it.tagName}.${it.className}`];
    });
}"""


def test_all_text_has_enough_contrast(visit, report):
    page = visit(report, "stages")
    click_row(page, "source", "torch.abs")
    for keys in ("2", "1", "3 n", "o", "4"):
        press(page, keys)
        assert {name for ratio, name in page.evaluate(CONTRASTS) if ratio < 4.5} == set()


def test_a_notebook_shows_the_report_inline(visit, explanation, tmp_path):
    from IPython.core.formatters import DisplayFormatter

    shown, _ = DisplayFormatter().format(explanation)
    assert shown["text/plain"] == repr(explanation) and __file__ not in shown["text/html"]
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f'<meta charset="utf-8"><input autofocus>{shown["text/html"]}', "utf-8")
    page = visit(notebook)
    frame, length = page.frame_locator("iframe"), page.evaluate("history.length")
    frame.get_by_role("tab", name="Stages").wait_for()
    assert page.locator("input:focus").count() == 1
    frame.get_by_role("tab", name="Stages").click()
    click_row(frame, "source", "torch.abs")
    assert marked(frame, "kernels")
    page.keyboard.press("Enter")
    assert tab_of(frame) == "stepper" and page.evaluate("history.length") == length
