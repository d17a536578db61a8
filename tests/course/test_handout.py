"""The hand-out has no solutions, and works without the clone: unpacked, and on a hosted service."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile

import handout
import pytest
from grading.exercises import TUTORIALS, everything
from nano import steps

pytestmark = pytest.mark.slow  # Only `make test-slow` installs jupytext.


def run(*command, cwd):
    return subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, encoding="utf-8")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("lecturer") / "course.zip"
    options = ["--url", path.as_uri(), "--snapshots", 1]
    done = run(sys.executable, handout.__file__, path, *options, cwd=path.parent)
    assert done.returncode == 0, done.stderr
    return path


@pytest.fixture
def unpacked(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path / "student")
    return tmp_path / "student" / "minidynamo-course"


def test_it_has_all_that_is_checked_and_no_solution(archive, unpacked):
    with zipfile.ZipFile(archive) as opened:
        contents = {opened.read(name) for name in opened.namelist()}
        assert [name for name in opened.namelist() if "solution" in name or "wrong" in name] == []
    for exercise in everything():
        assert exercise.solution.read_bytes() not in contents
        for path in (exercise.answers, exercise.checks):
            assert (unpacked / path.relative_to(TUTORIALS.parent)).exists()
    done = run(sys.executable, "tutorials/check.py", "--solutions", cwd=unpacked)
    assert done.returncode == 2 and "has no solutions" in done.stderr


def test_a_student_gets_only_the_snapshots_that_were_handed_out(unpacked):
    check, exercises = unpacked / "tutorials" / "check.py", unpacked / "tutorials" / "exercises"
    own, new = exercises / "nano.py", exercises / "nano_after_step_1.py"
    assert own.read_text("utf-8") == steps.snapshot(0)
    own.write_text("my work")
    assert run(sys.executable, check, "--snapshot", 1, cwd=unpacked).returncode == 0
    assert new.read_text("utf-8") == steps.snapshot(1)
    new.write_text("more of it")
    for step, message in {1: "exists already", 2: "ask your lecturer", 11: "0 to 10"}.items():
        done = run(sys.executable, check, "--snapshot", step, cwd=unpacked)
        assert done.returncode == 2 and message in done.stderr
    assert (own.read_text(), new.read_text()) == ("my work", "more of it")


def test_it_is_not_written_over_anything(tmp_path):
    done = run(sys.executable, handout.__file__, tmp_path, cwd=tmp_path)
    assert done.returncode == 2 and "exists already" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_lecturers_own_answers_stay_out(tmp_path, capsys):
    path = tmp_path / "01_tour.py"
    path.write_bytes(b"blank")
    assert handout.blank(path) == b"blank"
    settings = "-c user.name=test -c user.email=test@example.org -c commit.gpgsign=false"
    for command in ("init", "add .", f"{settings} commit -m All"):
        run("git", *command.split(), cwd=tmp_path).check_returncode()
    path.write_bytes(b"answered")
    assert handout.blank(path) == b"blank" and "left out" in capsys.readouterr().out


def test_a_notebook_installs_the_course_and_runs(unpacked, tmp_path):
    """The service has only this notebook, and torch and Jupyter, which are borrowed from here."""
    import nbformat
    from nbclient import NotebookClient

    home, environment = tmp_path / "home", tmp_path / "environment"
    home.mkdir()
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    borrowed = [folder for folder in sys.path if folder.endswith("-packages")]
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(borrowed))

    notebook = nbformat.read(unpacked / "tutorials" / "02_frame_hook.ipynb", as_version=4)
    solution = (TUTORIALS / "solutions" / "02_frame_hook.py").read_text(encoding="utf-8")
    cells = [
        "import course; course.edit(2); course.check(2)",
        f"%%writefile exercises/02_frame_hook.py\n{solution}",
        "course.check(2); print(minidynamo.__file__)",
        "course.snapshot(1)",
        "%cp exercises/nano_after_step_1.py exercises/nano.py",
        "course.check(step=1); course.demo(1)",
        "%%minidynamo\nminidynamo.compile(lambda x: x + 1)(torch.ones(1))",
    ]
    notebook.cells += map(nbformat.v4.new_code_cell, cells)
    client = NotebookClient(notebook, timeout=900, resources={"metadata": {"path": home}})
    client.config.KernelManager.update(transport="ipc", ip=str(tmp_path / "kernel"))
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = str(python)
    offline = {"NO_INDEX": "1", "NO_DEPS": "1", "IGNORE_INSTALLED": "1", "NO_CACHE_DIR": "1"}
    offline["NO_BUILD_ISOLATION"] = "0"  # pip reads this one the wrong way round.
    settings = {f"PIP_{name}": value for name, value in offline.items()}
    client.execute(env=os.environ | settings | {"CFLAGS": "-O0"})

    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    printed = "".join(each.get("text", "") for each in outputs)
    for part in ("0 of 2 passed", "2 of 2 passed", str(environment), "1 graph, 0 graph breaks"):
        assert part in printed
    assert "step 1.1 replaces_a_frame: passed" in printed and "FAILED" not in printed
    assert " has no " not in printed and "# minidynamo/" in str(outputs)
    assert any("image/svg+xml" in each.get("data", {}) for each in notebook.cells[-2].outputs)

    # The unpacked folder works too, with nothing but the minidynamo that came out of it.
    chapter = run(python, "tutorials/02_frame_hook.py", cwd=unpacked)
    assert chapter.returncode == 0 and " has no " not in chapter.stdout, chapter.stderr
    demo = run(python, "tutorials/nano/demos.py", 1, home / "exercises" / "nano.py", cwd=unpacked)
    assert "hooked(x) = tensor([0., 3.])" in demo.stdout, demo.stderr
