"""A script for torch.compile runs after one word has been changed."""

import subprocess
import sys
from pathlib import Path

import pytest

import minidynamo

pytestmark = [pytest.mark.slow, pytest.mark.needs("autograd", "nn", "polyfills")]

SCRIPT = Path(__file__).with_name("gpt_script.py").read_text(encoding="utf-8")
CHANGED = "import minidynamo\n" + SCRIPT.replace("torch.compile(", "minidynamo.compile(")
STATS = "\nprint(*vars(minidynamo.stats()).values())"


def lines_from(folder, *flags):
    script = folder / "script.py"
    script.write_text(CHANGED + STATS, encoding="utf-8")
    command = [sys.executable, script, *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return [line.split() for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    return lines_from(tmp_path_factory.mktemp("eager"), "--eager")[:-1]


@pytest.mark.parametrize("flags", [(), ("--bare",)], ids=["strips the prefix", "saves _orig_mod"])
def test_it_trains_resumes_and_samples_as_in_eager_with_no_warning(flags, eager, tmp_path):
    *lines, stats = lines_from(tmp_path, *flags)
    for (label, *got), (expected_label, *expected) in zip(lines, eager, strict=True):
        assert label == expected_label
        assert [*map(float, got)] == pytest.approx([*map(float, expected)], rel=1e-4)
    counts = minidynamo.Stats(*map(int, stats))
    assert 0 < counts.graphs <= 22 and counts.kernels
    assert (counts.graph_breaks, counts.fallbacks) == (0, 0)
