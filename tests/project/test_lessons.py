"""The demo, the tutorials and the examples of docs/views.md run, and show what they promise."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

# For each chapter, answers to its predictions that the text goes on to rely on.
ANSWERS = {
    "01_tour.py": [
        "9 tensors",
        "by hand: OFFSET=1, x=-3.0 gives -4.0: WRONG",
        "minidynamo: OFFSET=1, x=-3.0 gives 2.0: right",
        "minidynamo: OFFSET=10, x=3.0 gives 26.0: right",
        "3 graphs, 1 graph break",
        "was 1, is now 10",
        "np.tanh(",
    ],
    "02_frame_hook.py": [
        "= torch.relu(x)",
        "the same code: True",
        "Hooked *switch_hook(",
        "PyObject *run_segment(",
        "miss: activate\n  tensor(6.)\nhooked:\n  tensor(6.)\nplain:\nactivating",
        "factor was 2, is now 3",
    ],
}


def output_of(script, folder):
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("chapter", sorted(path.name for path in CHECKOUT.glob("tutorials/*.py")))
def test_a_tutorial(chapter, tmp_path):
    output = output_of(CHECKOUT / "tutorials" / chapter, tmp_path)
    assert [answer for answer in ANSWERS[chapter] if answer not in output] == []


@pytest.mark.slow
def test_the_demo(tmp_path):
    output = output_of(CHECKOUT / "examples" / "demo.py", tmp_path)
    for part in ("3 graphs, 1 graph break", "1 graph, 0 graph breaks", "Guards (", "def fused_"):
        assert part in output
    assert len(re.findall(r"same as eager\. .* a speed-up of \d", output)) == 2
    names = {f"{name}_{stage}.svg" for name in ("branch", "block") for stage in ("graph", "guards")}
    assert {path.name for path in (tmp_path / "out").iterdir()} == names


def test_the_examples_in_the_manual_of_the_views(tmp_path):
    manual = (CHECKOUT / "docs" / "views.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    (tmp_path / "example.py").write_text("\n".join(examples), encoding="utf-8")
    output = output_of("example.py", tmp_path)
    assert "3 graphs, 1 graph break" in output and "Saved for the backward pass" in output
    assert (tmp_path / "graph.svg").exists()
