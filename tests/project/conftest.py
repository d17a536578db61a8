import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
BUILT = (".*", "build", "dist", "out", "wheelhouse", "*.egg-info", "__pycache__", "*.so", "*.pyd")


@pytest.fixture
def unbuilt_checkout(tmp_path):
    """A copy of the project, as a fresh clone has it."""
    return shutil.copytree(CHECKOUT, tmp_path / "checkout", ignore=shutil.ignore_patterns(*BUILT))
