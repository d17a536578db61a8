import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS = Path(__file__).parents[2] / "tutorials"
sys.path.append(str(TUTORIALS))


@pytest.fixture
def run(tmp_path):
    """Runs a script of the course as a user would, from some other folder."""

    def run(script, *arguments):
        command = [sys.executable, TUTORIALS / script, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")

    return run
