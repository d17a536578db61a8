"""The tutorials run and show what their text says, and their exercises can be done and checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
TUTORIALS = CHECKOUT / "tutorials"
CHAPTERS = sorted(TUTORIALS.glob("[0-9]*.py"))
sys.path += [str(TUTORIALS), str(CHECKOUT / "docs" / "site")]

import course  # noqa: E402

each_chapter = pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)


def claims_of(chapter):
    """What the chapter's text relies on its cells to print. `...` stands for anything."""
    claims = Path(__file__).with_name("course_claims.txt").read_text(encoding="utf-8")
    return re.search(rf"^\[{chapter.stem}\]\n(.*?)\n$", claims + "\n", re.S | re.M)[1].splitlines()


def unmet_claims(chapter, output):
    output = " ".join(output.split())
    patterns = {each: ".*".join(map(re.escape, each.split("..."))) for each in claims_of(chapter)}
    return [claim for claim, pattern in patterns.items() if not re.search(pattern, output)]


def run(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


@pytest.mark.slow
@each_chapter
def test_a_chapter_as_a_notebook(chapter):
    """`make site` then uses the outputs of this run."""
    import chapters

    notebook = chapters.run(chapter.read_text(encoding="utf-8"))
    output = chapters.text_of(notebook)
    skipped = re.findall(r"^(?:Skipped, because|torch \S+ has no) .*", output, re.MULTILINE)
    if skipped and sys.platform != "linux":
        pytest.skip(skipped[0])
    assert skipped + unmet_claims(chapter, output) == []
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    pictures = list(filter(None, (each.get("data", {}).get("image/svg+xml") for each in outputs)))
    assert pictures and not any("nothing reached" in each for each in pictures)
    assert re.findall(".*(?:Nothing reached|ipykernel|Warning:).*", output) == []
    # A script does not show the value of a cell's last line.
    assert [each for each in outputs if each.output_type == "execute_result"] == []


@pytest.mark.slow
def test_a_chapter_as_a_script_in_another_directory(tmp_path):
    chapter = CHAPTERS[1]
    done = run(chapter, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert unmet_claims(chapter, done.stdout + done.stderr) == []
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"02_frames.svg", "nano_1.svg"}


@each_chapter
def test_all_that_a_chapter_quotes_of_ours_exists(chapter):
    names = re.findall(r'"((?:minidynamo\.[\w.]+)|runtime/\w+\.c:\w+)"', chapter.read_text("utf-8"))
    assert names
    for name in names:
        file, source = course.source_of(name)
        assert (CHECKOUT / file).exists() and re.split("[.:]", name)[-1] in source


@each_chapter
def test_a_chapter_has_the_shape_of_the_course(chapter):
    text, number = chapter.read_text(encoding="utf-8"), int(chapter.name[:2])
    compile(text, chapter.name, "exec")  # Plain Python, with nothing that only a notebook knows.
    parts = [
        rf"# # {number}[ab]?\. ",
        r"\?\*\*",
        "assumes",
        "takes",
        "Predict",
        "y hand",
        "## Ours",
    ]
    parts += ["## The real thing", "## Exercises", chapter.name, f"check.py {number}`"]
    assert [part for part in parts if not re.search(part, text)] == []
    listed = re.findall(r"^# \d\. \*\*`(\w+)`", text, re.MULTILINE)
    checks = (TUTORIALS / "checks" / chapter.name).read_text(encoding="utf-8")
    assert listed == re.findall(r"^def check_(\w+)", checks, re.MULTILINE)
    assert 1 <= len(listed) <= 3


def test_a_missing_c_compiler_is_said_plainly(tmp_path):
    program = "import course; print(course.available('c'))"
    done = run("-c", f"import os; os.environ['CC'] = 'no-such-cc'; {program}", cwd=TUTORIALS)
    assert re.fullmatch(r"Skipped, because .*compiler.*\nFalse\n", done.stdout), done.stderr
