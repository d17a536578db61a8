"""A seeded slice of the sweep. Importing `op_db` changes torch's settings, so it gets a process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def sweep(tmp_path, *arguments, first=""):
    log = tmp_path / "log.jsonl"
    script = f"from operators import sweep\n{first}\nraise SystemExit(sweep.main())"
    command = [sys.executable, "-c", script, "--log", log, *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert log.exists(), result.stderr
    return result.returncode, [json.loads(line) for line in log.read_text().splitlines()]


def test_a_slice_matches_eager(tmp_path):
    status, verdicts = sweep(tmp_path, "--slice", "20")
    assert {each["name"]: each["failures"] for each in verdicts if each["failures"]} == {}
    assert status == 0 and len(verdicts) == 20
    assert sum(not (each["breaks"] or each["unlowered"]) for each in verdicts) >= 15
    assert sum(each["has_kernel"] for each in verdicts) >= 8


SABOTAGE = """
import os, signal
from minidynamo.codegen.decompositions import RULES
from minidynamo.tensors.operators import aten
RULES[aten.cos.default] = lambda out, x: os.kill(os.getpid(), signal.SIGKILL)
RULES[aten.tan.default] = RULES[aten.tanh.default]
"""


def test_a_crash_and_a_wrong_kernel_are_reported_and_the_sweep_goes_on(tmp_path):
    status, verdicts = sweep(tmp_path, "cos", "tan", "neg", "--targets", "numpy", first=SABOTAGE)
    crashed, wrong, right = (each["failures"] for each in verdicts)
    assert status == 1 and "crashed" in crashed[0] and "differ" in wrong[0] and not right
