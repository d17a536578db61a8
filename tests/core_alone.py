"""Run the core's tests in a copy of the package from which every plug-in has been deleted.

python tests/core_alone.py [arguments for pytest]
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
COPY = CHECKOUT / "build" / "core"
CORE = "api cache codegen cpython guards lowering rewrite runtime tensors tracer".split()


def make_copy():
    shutil.rmtree(COPY, ignore_errors=True)
    leave_out = shutil.ignore_patterns("__pycache__", "_tiles.*")
    shutil.copytree(CHECKOUT / "minidynamo", COPY / "minidynamo", ignore=leave_out)
    shutil.copytree(CHECKOUT / "codegen", COPY / "minidynamo" / "codegen", ignore=leave_out)
    shutil.copytree(CHECKOUT / "tests", COPY / "tests", ignore=leave_out)
    shutil.copy(CHECKOUT / "pyproject.toml", COPY)
    for plugin in runpy.run_path(CHECKOUT / "minidynamo" / "plugins.py")["PLUGINS"]:
        folder = plugin.replace(".", "/")
        shutil.rmtree(COPY / "minidynamo" / folder)
        shutil.rmtree(COPY / "tests" / folder, ignore_errors=True)


def make_python():
    """An environment with the same packages, but in which no import can reach the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", COPY / "venv"], check=True)
    packages = next(COPY.glob("venv/**/site-packages"))
    borrowed = [folder for folder in sys.path if folder.endswith("-packages")]
    (packages / "core.pth").write_text("\n".join([str(COPY), *borrowed]), encoding="utf-8")
    return COPY / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"


if __name__ == "__main__":
    make_copy()
    has_paths = any(each.startswith("tests") for each in sys.argv[1:])
    paths = [] if has_paths else [f"tests/{x}" for x in CORE if (COPY / "tests" / x).exists()]
    command = [make_python(), "-m", "pytest", "-m", "not slow", *paths, *sys.argv[1:]]
    sys.exit(subprocess.run(command, cwd=COPY).returncode)
