"""The checks of the exercises and labs pass right answers, and fail blank and wrong ones."""

import json
import runpy
import shutil
import tomllib
from pathlib import Path

import pytest
from grading.exercises import exercises_of

import minidynamo

EXERCISES = {each.label: each for each in (*exercises_of("chapter"), *exercises_of("lab"))}
CHOICE = [*{each.number for each in exercises_of("chapter")}, "--lab"]
WRONG = tomllib.loads(Path(__file__).with_name("wrong_answers.toml").read_text(encoding="utf-8"))


def planted(source, answer):
    if "right" not in answer:
        return f"{source}\n{answer['wrong']}\n"
    assert source.count(answer["right"]) == 1, answer
    return source.replace(answer["right"], answer["wrong"])


def numbered(label):
    """Submission n has the n-th wrong answer to each exercise, so that few runs try them all.

    The checks of a lab run the same code, so its wrong answers must not meet.
    """
    exercise = EXERCISES[label]
    return enumerate(WRONG[label], exercise.position - 1 if exercise.kind == "lab" else 0)


def grade(run, folder, seed):
    done = run("check.py", *CHOICE, "--submissions", folder, "--seed", seed, "--json", "-")
    assert done.returncode == 0, done.stderr
    submissions = json.loads(done.stdout)["submissions"]
    return {each["name"]: {x["exercise"]: x for x in each["checks"]} for each in submissions}


def test_the_exercises_keep_their_numbers():
    labels = ("1.1", "5.2", "8.1", "8.3", "10.3", "13.3")
    names = "shift live_variables concatenate one_reduction_each deep counting_backend"
    assert [EXERCISES[label].name for label in labels] == names.split()


def test_every_exercise_has_a_wrong_answer():
    assert WRONG.keys() == EXERCISES.keys()
    for label, answers in WRONG.items():
        solution = EXERCISES[label].solution
        for answer in answers:
            compile(planted(solution.read_text(encoding="utf-8"), answer), label, "exec")


@pytest.mark.slow
def test_blank_and_wrong_answers_fail(run, tmp_path):
    (tmp_path / "blank").mkdir()
    for label, exercise in EXERCISES.items():
        shutil.copy(exercise.answers, tmp_path / "blank")
        for number, answer in numbered(label):
            path = tmp_path / str(number) / exercise.answers.name
            path.parent.mkdir(exist_ok=True)
            source = (path if path.exists() else exercise.solution).read_text(encoding="utf-8")
            path.write_text(planted(source, answer), encoding="utf-8")

    grades, surprises = grade(run, tmp_path, seed=1), []
    assert {each["status"] for each in grades["blank"].values()} == {"not started", "failed"}
    for label in WRONG:
        for number, answer in numbered(label):
            found = grades[str(number)][label]
            is_a_typo = "NameError" in found["message"] or "does not load" in found["message"]
            if found["status"] != "failed" or answer["says"] not in found["message"] or is_a_typo:
                surprises.append(found)
    assert surprises == []


@pytest.mark.slow
def test_the_solutions_pass(run):
    done = run("check.py", *CHOICE, "--solutions")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(f"{len(EXERCISES)} of {len(EXERCISES)} passed\n")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::minidynamo.RecompileLimitWarning")
@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_lab_shows_its_symptom_and_its_solution_does_not(number, capsys):
    (lab, *_) = exercises_of("lab", [number])
    for path in (lab.answers, lab.solution):
        with minidynamo.extend.temporarily():
            runpy.run_path(str(path), run_name="__main__")
        printed = capsys.readouterr().out
        assert printed and (" <- " in printed) == (path == lab.answers)
