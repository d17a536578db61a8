"""The training examples run. Each compares itself with eager, and fails if they differ."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(name):
    script = Path(__file__).parents[2] / "examples" / name
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # Threads crawl on a busy machine.
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_gpt_follows_the_loss_curve_of_eager():
    output = run("train_gpt.py")
    losses = {
        row[0]: float(row[2]) for row in map(str.split, output.splitlines()) if row[0].isdigit()
    }
    assert losses["199"] < losses["0"] / 2
    # The forward graph, the update that makes AdamW's state, and that of all later steps.
    assert "graphs=3, graph_breaks=1," in output
    assert "fallbacks=0" in output and "kernels=0" not in output


def test_distributed_data_parallel():
    output = run("train_distributed.py")
    assert output.count("CompiledBackward") == 10 and "graphs=3, graph_breaks=0," in output


def table_in(output):
    """The rows after the last heading, with their numbers as numbers."""
    rows = output.rpartition("saved bytes")[2].replace(",", "").replace("no pass", "none")
    rows = map(str.split, rows.splitlines()[1:])
    return {name: [*map(float, numbers)] for name, *numbers in rows}


@pytest.mark.needs("research")
def test_fused_attention_saves_less_than_half():
    output = run("fuse_attention.py")
    table = table_in(output)
    assert [row[0] for row in table.values()] == [0, 0, 2] and "is also used" in output
    assert table["forward"][1] < table["none"][1] / 2
    assert all(error < 1e-4 for _, _, error in table.values())


def test_five_budgets_are_met():
    rows = table_in(run("memory_budget.py")).values()
    assert len(rows) == 5 and all(0.6 * budget < saved <= budget for budget, saved, *_ in rows)
    peaks = [peak for _, _, peak, _ in rows]
    assert min(peaks) < 0.75 * peaks[0]
