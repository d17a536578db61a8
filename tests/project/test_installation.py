"""Each way of installing gives a package that runs the README's example outside the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

AFTERWARDS = """
import sys, minidynamo
assert minidynamo.__file__.startswith(sys.prefix), minidynamo.__file__
assert minidynamo.codegen.__file__.startswith(sys.prefix), minidynamo.codegen.__file__
assert minidynamo.stats().graphs > 0 and minidynamo.stats().fallbacks == 0, minidynamo.stats()
assert "torch._dynamo" not in sys.modules
minidynamo.explain(abs)(1).save("report.html")  # Its page, style and scripts are data files.
print("the example ran compiled")
"""


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def distribution(kind, checkout):
    run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", cwd=checkout)
    (built,) = (checkout / "dist").iterdir()
    return built


def git_url(checkout):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "All", cwd=checkout)
    return f"git+{checkout.as_uri()}"


def new_environment(folder):
    """An empty environment that borrows torch and pip from this one, to download nothing.

    Python runs no .pth file in a borrowed folder, so the editable install stays out of sight.
    """
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
    site_packages = Path(run(python, "-c", ask, cwd=folder).strip())
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python, site_packages


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_the_installed_package_runs_the_readme(way, unbuilt_checkout, tmp_path):
    readme = (unbuilt_checkout / "README.md").read_text(encoding="utf-8")
    example = re.search(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    assert example, "README.md has no Python example"
    source = git_url(unbuilt_checkout) if way == "git" else distribution(way, unbuilt_checkout)

    python, site_packages = new_environment(tmp_path / "environment")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", source, cwd=tmp_path)
    shutil.rmtree(unbuilt_checkout)

    installed = {path.name for path in site_packages.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"borrowed.pth", "minidynamo"}
    assert (site_packages / "minidynamo" / "py.typed").exists()
    (tmp_path / "example.py").write_text(example[1] + AFTERWARDS, encoding="utf-8")
    assert "the example ran compiled" in run(python, "example.py", cwd=tmp_path)
