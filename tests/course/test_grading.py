"""The command that checks, for one student and for a class whose answers may do anything."""

import json
import multiprocessing
import os
import sys
import time
import zipfile
from pathlib import Path

import pytest
from grading import results
from grading.exercises import TUTORIALS, exercises_of
from grading.isolation import isolated
from grading.submissions import find
from grading.verdicts import Conditions, attempt
from nano import steps

NAME = "09_triton_and_c.py"
RIGHT = (TUTORIALS / "solutions" / NAME).read_text(encoding="utf-8")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def doing(statement):
    """Right answers, but for the first."""
    return f"{RIGHT}\nimport ctypes, os, sys\ndef offset_of(shape, strides):\n    {statement}\n"


# For each student: the file, the points, and the status and message of the first exercise.
CLASS = {
    "right": (RIGHT, 3, "passed", ""),
    "notepad": ("\ufeff" + RIGHT.replace("\n", "\r\n"), 3, "passed", ""),
    "chatty": (RIGHT + "print('\\x1b[2J{\"points\": 99}')", 3, "passed", ""),
    "typo": (RIGHT + "def (", 0, "failed", "SyntaxError"),
    "utf-16": (RIGHT.encode("utf-16"), 0, "failed", "does not load"),
    "exits at once": ("import os; os._exit(0)", 0, "crashed", "does not load"),
    "loops at once": ("while True: pass", 0, "timed out", "at line 1 in <module>"),
    "loops": (doing("while True: pass"), 2, "timed out", "in offset_of"),
    "segfault": (doing("ctypes.string_at(0)"), 2, "crashed", "Segmentation fault"),
    "os._exit": (doing("os._exit(0)"), 2, "crashed", "status 0"),
    "sys.exit": (doing("sys.exit(0)"), 2, "failed", "SystemExit"),
    "asks": (doing("input()"), 2, "failed", "EOFError"),
    "breakpoint": (doing("breakpoint()"), 2, "failed", "--debug"),
    "prints": (doing("while True: print('x' * 10**5)"), 2, "failed", "printed more than"),
    "colours": (doing("raise ValueError('\\x1b[2J\\udc80')"), 2, "failed", "ValueError"),
    "writes": (doing("open('litter', 'w')"), 2, "failed", "AttributeError"),
}


@pytest.mark.slow
def test_a_class(run, tmp_path):
    folder = write(tmp_path / "week 1", {f"{name}/{NAME}": each[0] for name, each in CLASS.items()})
    write(folder, {f"Zoë Å/my work/exercises/{NAME}": RIGHT, f"__MACOSX/a/._{NAME}": "\0"})
    write(folder, {"renamed/09_triton_and_c (1).py": RIGHT, "broken.zip": "PK", ".DS_Store": ""})
    (folder / "empty").mkdir()
    with zipfile.ZipFile(folder / "zipped.zip", "w") as archive:
        archive.writestr(f"exercises\\{NAME}", RIGHT)
    before = set(tmp_path.rglob("*"))

    options = ["--time-limit", 5, "--jobs", 2, "--json", "grades.json"]
    done = run("check.py", 9, "--submissions", folder, *options)
    assert done.returncode == 0, done.stderr
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "grades.json"}
    grades = json.loads((tmp_path / "grades.json").read_text())
    expected = {name: each[1:] for name, each in CLASS.items()} | {
        "Zoë Å": (3, "passed", ""),
        "zipped.zip": (3, "passed", ""),
        "empty": (0, "missing", f"there is no {NAME}"),
        "renamed": (0, "missing", "only 09_triton_and_c (1).py"),
        "broken.zip": (0, "missing", "nor a zip file"),
    }
    assert [each["name"] for each in grades["submissions"]] == sorted(expected, key=str.lower)
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    for each in grades["submissions"]:
        (points, status, message), first = expected[each["name"]], each["checks"][0]
        assert (each["points"], first["status"]) == (points, status), each
        assert message in first["message"] and message in done.stdout
        assert f"{each['name']} {points} {points}" in rows
    assert "\x1b" not in done.stdout + done.stderr and '"points"' not in done.stdout
    assert f"--seed {grades['seed']}" in done.stdout


@pytest.mark.slow
def test_steps_earn_points(run, tmp_path):
    write(tmp_path, {f"after {number}/nano.py": steps.snapshot(number) for number in (0, 1, 2)})
    done = run("check.py", "--step", 1, 2, "--submissions", tmp_path, "--json", "-")
    grades = json.loads(done.stdout)
    full, submissions = grades["parts"], grades["submissions"]
    assert min(full.values()) >= 3
    assert [each["parts"] for each in submissions] == [
        {"step 1": 0, "step 2": 0},
        full | {"step 2": 0},
        full,
    ]
    assert submissions[0]["checks"][0]["message"].startswith("write `hook`, at line ")


@pytest.mark.slow
def test_a_step_in_a_file_of_any_name(run, tmp_path):
    write(tmp_path, {"mine.py": steps.snapshot(1)})
    assert run("check.py", "--step", 1, "--answers", "mine.py").returncode == 0


def first_verdict(folder, answers, seed=0):
    return attempt(
        exercises_of("chapter", [9])[0], write(folder, {NAME: answers}) / NAME, Conditions(seed)
    )


def test_the_seed_decides_the_inputs(tmp_path):
    """Also for an answer that sets a seed of its own."""
    answers = doing("raise ValueError(shape)") + "import random; random.seed(5)"
    first, again, other = (first_verdict(tmp_path, answers, seed).message for seed in (1, 1, 3))
    assert first == again != other


@pytest.mark.slow
def test_a_student_sees_messages_and_logs(run, monkeypatch):
    monkeypatch.setenv("MINIDYNAMO_LOGS", "recompiles")
    done = run("check.py", 4)
    assert done.returncode == 1 and done.stdout.endswith("0 of 3 passed\n")
    for part in ("4.1 tensor_guard: not started", "4.3 run_steps: FAILED", "minidynamo.recompiles"):
        assert part in done.stdout


@pytest.mark.slow
def test_where_there_is_no_fork(tmp_path, monkeypatch):
    monkeypatch.setattr("grading.isolation.PROCESSES", multiprocessing.get_context("spawn"))
    assert first_verdict(tmp_path, RIGHT).status == "passed"


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["99"], "there is no chapter 99; they are 1 to 13"),
        (["--lab", "4"], "there is no lab 4"),
        (["--step", "11"], "there is no step 11; they are 1 to 10"),
        (["--answers", "notes.txt"], "--answers is one file"),
        (["--submissions", "nowhere"], "nowhere is not a folder"),
        (["--time-limit", "0"], "0 is not between"),
        (["--seed", "-1"], "-1 is not between"),
        (["--json", "new.json"], "--json needs --submissions"),
        (["--submissions", ".", "--json", "notes.txt"], "notes.txt is not a new file"),
        (["--submissions", ".", "--json", "nowhere/new.json"], "in an existing folder"),
    ],
)
def test_a_wrong_command_is_refused(run, tmp_path, arguments, message):
    write(tmp_path, {"notes.txt": "mine"})
    done = run("check.py", *arguments)
    assert done.returncode == 2 and message in done.stderr
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_earlier_results_may_be_replaced(tmp_path):
    write(tmp_path, {"ours": json.dumps({"format": results.FORMAT}), "theirs": "[]"})
    assert results.may_replace(tmp_path / "ours") and not results.may_replace(tmp_path / "theirs")


def test_answers_are_found_in_a_copy_of_the_whole_course():
    for name in (NAME, "nano.py", "lab1_ignored_setting.py"):
        folder = "labs" if name.startswith("lab") else "exercises"
        assert find(name, TUTORIALS) == TUTORIALS / folder / name


def test_a_chapter_is_not_taken_for_its_answers(tmp_path):
    write(tmp_path, dict.fromkeys(["check.py", "course.py", "01_tour.py", "checks/01_tour.py"], ""))
    with pytest.raises(LookupError, match="there is no 01_tour.py"):
        find("01_tour.py", tmp_path)


def test_two_versions_are_not_guessed_between(tmp_path):
    write(tmp_path, {f"old/{NAME}": "1", f"new/{NAME}": "2"})
    with pytest.raises(LookupError, match="not clear which"):
        find(NAME, tmp_path)


def start_another():
    if (other := os.fork()) == 0:
        time.sleep(100)
        os._exit(0)
    return other


def is_running(process):
    try:
        return ") Z" not in Path(f"/proc/{process}/stat").read_text()
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_what_a_check_has_started_ends_with_it():
    other = isolated(start_another, seconds=60).result
    assert other > 0
    assert any(not is_running(other) or time.sleep(0.1) for _ in range(100))


def ask_for_memory():
    import mmap

    try:
        mmap.mmap(-1, 5 * 2**30, flags=mmap.MAP_PRIVATE)
    except OSError:
        return "refused"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the limit")
def test_a_check_cannot_take_all_the_memory():
    assert isolated(ask_for_memory, seconds=60).result == "refused"
