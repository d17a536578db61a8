"""The set-up: which torch it installs, and that nothing sends a user to a stranger's package."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs start.py on a made-up machine, and returns the commands that it gave."""
    shutil.copytree(CHECKOUT / "requirements", tmp_path / "requirements")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA", raising=False)

    def run(*arguments, platform="linux", gpu=False, fails="^$"):
        def pretend(command, **options):
            commands.append(" ".join(command))
            if "venv" in command:
                Path(script["PYTHON"]).parent.mkdir(parents=True)
                Path(script["PYTHON"]).touch()
            return subprocess.CompletedProcess(command, bool(re.search(fails, commands[-1])), "")

        commands = run.commands = []
        with monkeypatch.context() as machine:
            machine.setattr(sys, "platform", platform)
            machine.setattr(shutil, "which", lambda name: gpu)
            machine.setattr(subprocess, "run", pretend)
            script = runpy.run_path(str(CHECKOUT / "start.py"))
            script["main"](*arguments)
        return "\n".join(commands)

    return run


def test_without_a_gpu_torch_comes_without_cuda(start, capsys):
    commands = start("demo")
    assert re.search(r"\+cpu.*base.txt.*--editable.*demo.py", commands, re.DOTALL)
    assert "--quiet" not in commands and "without CUDA" in capsys.readouterr().out


def test_cuda_is_never_the_silent_second_choice(start):
    with pytest.raises(SystemExit, match="(?s)PIP_EXTRA_INDEX_URL.*CUDA=1"):
        start("demo", fails=r"\+cpu")
    assert not any("base.txt" in command for command in start.commands)


@pytest.mark.parametrize("machine", [{"gpu": True}, {"platform": "darwin"}, {"platform": "win32"}])
def test_elsewhere_pip_chooses(start, machine):
    commands = start("test", "-x", **machine)
    assert "+cpu" not in commands and commands.endswith("not slow -x")
    assert ("python.exe -m pytest" in commands) == (machine.get("platform") == "win32")


def test_a_step_is_done_again_only_after_a_change(start):
    start("setup")
    assert start("setup") == ""
    later = Path(".venv/tools.done").stat().st_mtime + 1
    os.utime("requirements/test.txt", (later, later))
    commands = start("setup")
    assert "test.txt" in commands and "base.txt" not in commands


def test_another_python_is_refused_before_anything_is_made(start, monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(SystemExit, match="3.11 to 3.14"):
        start("demo")
    assert start.commands == []


def test_nothing_installs_minidynamo_by_name():
    """That name on the package index is not ours."""
    by_name = re.compile(r"""pip3? install\s+(-\S+\s+)*['"]?minidynamo(?![/\w]| @)""")
    folders = "minidynamo codegen docs tutorials examples benchmarks".split()
    paths = [*CHECKOUT.glob("*.*"), *(x for each in folders for x in (CHECKOUT / each).rglob("*"))]
    texts = [path for path in paths if path.suffix in (".md", ".py", ".in", ".js", ".html")]
    assert len(texts) > 300
    assert not [path for path in texts if by_name.search(path.read_text(encoding="utf-8"))]


@pytest.mark.skipif(sys.platform != "linux", reason="CI's script is for Linux")
def test_ci_says_all_that_is_missing_when_it_is_not_root(tmp_path):
    for name in ("dirname", "sort", "tr", "git"):
        (tmp_path / name).symlink_to(shutil.which(name))
    (tmp_path / "id").write_text("#!/bin/sh\necho 1000\n")
    (tmp_path / "id").chmod(0o755)
    command = [shutil.which("bash"), CHECKOUT / ".ci" / "run"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and not done.stdout
    assert "micromamba is missing" in done.stderr
    assert re.search("sudo apt-get install .*chromium .*make .*wine", done.stderr)
    assert "git" not in done.stderr
