"""Draw the pictures of the README, docs/views.md and docs/report.md. `make pictures` runs this."""

import contextlib
import re
import runpy
import shutil
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from transformers import GPT2Config, GPT2LMHeadModel

import minidynamo


def log(x):
    print("mean:", x.mean())


def scale(a, b):
    x = a / (torch.abs(a) + 1)
    log(x)
    if b.sum() < 0:
        b = b * -1
    return x * b


def loss(x, weight, y):
    hidden = torch.tanh(x @ weight)
    return ((hidden - y) ** 2).mean()


def save(diagram, name):
    diagram.attr(dpi="96")
    print("Saved", diagram.save(Path(__file__).with_name(f"{name}.png")))


def photograph_the_report(chromium, of_a_model):
    """That of the first example in docs/report.md, and that of a model."""
    here = Path(__file__).absolute().parent
    program = re.search(r"(?s)```python\n(.*?)```", (here.parent / "report.md").read_text("utf-8"))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("example.py").write_text(program[1])
        steps = runpy.run_path("example.py")["explanation"].steps
        division = next(step for step in steps if step.instruction.argument == "truediv")
        with sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 1360, "height": 680})
            address = Path(folder, "report.html").as_uri()
            page.goto(f"{address}#stages")
            page.locator("#pane-source .row", has_text="** power").click()
            page.screenshot(path=here / "report_stages.png")
            page.goto(f"{address}#stepper/{division.number}")
            page.screenshot(path=here / "report_stepper.png")
            address = Path(of_a_model.save("model.html")).absolute().as_uri()
            page.goto(f"{address}#stages?module=transformer.h[7].mlp")
            page.locator("#pane-source .row", has_text="self.act(").click()
            page.screenshot(path=here / "report_modules.png")


torch.manual_seed(0)
a, b = torch.randn(10), torch.ones(10)
compiled = minidynamo.compile(scale)
with minidynamo.watch() as calls:
    for _ in range(3):
        compiled(a, b)
save(calls.diagram("frames"), "frames")

inputs = torch.randn(64, 32), torch.randn(32, 16, requires_grad=True), torch.randn(64, 16)
save(minidynamo.explain(loss, backend="numpy")(*inputs).diagram("fusion"), "fusion")

model = GPT2LMHeadModel(GPT2Config(n_layer=12, n_embd=64, n_head=4, use_cache=False)).eval()
with torch.no_grad():
    explanation = minidynamo.explain(model, backend="numpy")(torch.randint(50257, (2, 16)))
save(explanation.diagram("graph"), "graph")

minidynamo.reset()
if chromium := shutil.which("chromium"):
    photograph_the_report(chromium, explanation)
else:
    print("The pictures of the report stay as they are: there is no chromium on PATH.")
