"""Set up .venv and run something in it, on a machine without `make` too.

    python start.py demo          compile a transformer block, and show every stage
    python start.py test [ARGS]   run the quick tests; ARGS go to pytest
    python start.py setup         only install, and build the C runtime

Set CUDA=1 to get torch's build for CUDA on Linux although no NVIDIA GPU is found.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

VENV = Path(".venv")
PYTHON = str(VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python"))
PIP = [PYTHON, "-m", "pip", "--disable-pip-version-check"]
NO_CPU_BUILD = """\
The index that pip uses has torch only with about 3 GB of CUDA. Run this again in one of two ways:
  - with PIP_EXTRA_INDEX_URL set to the index for the CPU that PyTorch's "Get Started" page names;
  - with CUDA=1, to download the large build."""


def run(*command):
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def create_environment():
    if not (3, 11) <= sys.version_info[:2] <= (3, 14):
        sys.exit(
            f"minidynamo supports CPython 3.11 to 3.14, and this is {sys.version.split()[0]}. "
            "Choose another, as in `python3.12 start.py demo` or `make PYTHON=python3.12 demo`."
        )
    if subprocess.run([sys.executable, "-m", "venv", str(VENV)]).returncode:
        shutil.rmtree(VENV, ignore_errors=True)
        sys.exit(1)


def about_torch():
    return subprocess.run([*PIP, "show", "torch"], capture_output=True, errors="replace").stdout


def install_torch_for_the_cpu():
    """On Linux, pip's own choice of torch brings gigabytes of CUDA, even where it is of no use."""
    version = re.search(r"^torch==(\S+)", Path("requirements/base.txt").read_text(), re.M)[1]
    if re.search(rf"^Version: {re.escape(version)}\b", about_torch(), re.M):
        return
    print(f"No NVIDIA GPU was found, so torch {version} is installed without CUDA.", flush=True)
    if subprocess.run([*PIP, "install", "--no-deps", f"torch=={version}+cpu"]).returncode:
        sys.exit(NO_CPU_BUILD)


def install_base():
    has_gpu = shutil.which("nvidia-smi") or os.environ.get("CUDA") == "1"
    if sys.platform == "linux" and not has_gpu:
        install_torch_for_the_cpu()
    run(*PIP, "install", "-r", "requirements/base.txt")


def install_tools():
    run(*PIP, "install", "-r", "requirements/test.txt")
    if not re.search("^Requires:.*triton", about_torch(), re.M):
        run(*PIP, "install", "-r", "requirements/triton.txt")


def build():
    run(*PIP, "install", "--no-build-isolation", "--no-deps", "--editable", ".")


# What each step says and does, and the files whose change has it done again.
STEPS = {
    "base": ("Installing torch and NumPy", install_base, "requirements/base.txt"),
    "built": ("Building the C runtime", build, "runtime runtime/**/* setup.py pyproject.toml"),
    "tools": ("Installing the test tools", install_tools, "requirements/t*.txt"),
}
QUICK_TESTS = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", "-m", "not slow"]
# The steps that each command needs, and what it then has Python run.
COMMANDS = {
    **{name: (["base", name], []) for name in STEPS},  # For the Makefile.
    "setup": ([*STEPS], []),
    "demo": (["base", "built"], ["examples/demo.py"]),
    "test": ([*STEPS], ["-m", "pytest", *QUICK_TESTS]),
}


def bring_up_to_date(name):
    """An empty file records when the step was last done, for `make` too."""
    announcement, do, patterns = STEPS[name]
    stamp = VENV / f"{name}.done"
    inputs = [path for each in [*patterns.split(), ".venv/base.done"] for path in Path().glob(each)]
    if not stamp.exists() or any(x.stat().st_mtime_ns > stamp.stat().st_mtime_ns for x in inputs):
        print(f"== {announcement}", flush=True)
        do()
        stamp.touch()


def main(command="", *arguments):
    if command not in COMMANDS:
        sys.exit(__doc__)
    if not Path(PYTHON).exists():
        create_environment()
    steps, program = COMMANDS[command]
    for name in steps:
        bring_up_to_date(name)
    if program:
        run(PYTHON, *program, *arguments)


if __name__ == "__main__":
    os.chdir(Path(__file__).resolve().parent)
    main(*sys.argv[1:])
