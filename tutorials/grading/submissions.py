"""Find the answers in what a class has handed in, and grade each submission."""

import difflib
import functools
import itertools
import os
import tempfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from grading.isolation import PROCESSES
from grading.verdicts import Verdict, verdicts

# A student may hand in the whole course, where these hold other files with the answers' names.
NOT_ANSWERS = {"checks", "solutions", "snapshots", "site-packages", "build", "__pycache__"}


def is_litter(name):
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def submissions_in(folder):
    """Each folder or zip file is one. So is any other file, so that none is lost without a word."""
    paths = (path for path in folder.iterdir() if not is_litter(path.name))
    return sorted(paths, key=lambda path: (path.name.casefold(), path.name))


def python_files(folder):
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(x for x in folders if not is_litter(x) and x not in NOT_ANSWERS)
        is_chapters = {"course.py", "check.py"} <= set(files) and Path(parent).name != "exercises"
        is_reference = "steps.py" in files and Path(parent).name == "nano"
        if not is_chapters and not is_reference:
            names = (x for x in sorted(files) if x.lower().endswith(".py") and not is_litter(x))
            yield from (Path(parent, name) for name in names)


def find(name, folder):
    """The file of this name, at any depth. Of several, the one in a folder `exercises`."""
    files = list(python_files(folder))
    found = [path for path in files if path.name.lower() == name]
    found = [path for path in found if path.parent.name.lower() == "exercises"] or found
    if not found:
        close = difflib.get_close_matches(name, [path.name for path in files], 1, 0.8)
        raise LookupError(f"there is no {name}" + (f", only {close[0]}" if close else ""))
    if len({path.read_bytes() for path in found}) > 1:
        listed = ", ".join(str(path.relative_to(folder)) for path in found)
        raise LookupError(f"it is not clear which of these to check: {listed}")
    return found[0]


def verdicts_in(folder, exercises, conditions):
    """A verdict for each exercise, on the answers that lie somewhere in the folder."""
    for name, group in itertools.groupby(exercises, lambda exercise: exercise.answers.name):
        group = list(group)
        try:
            path = find(name, folder)
        except (LookupError, OSError) as error:
            yield from (Verdict("missing", str(error)) for _ in group)
        else:
            yield from verdicts(group, path, conditions)


def grade(submission, exercises, conditions):
    with tempfile.TemporaryDirectory(prefix="submission-") as scratch:
        try:
            folder = submission if submission.is_dir() else unpack(submission, Path(scratch))
        except Exception as error:  # A damaged archive has many ways to fail.
            message = f"it is not a folder, nor a zip file that can be read ({error})"
            return [Verdict("missing", message)] * len(exercises)
        return [
            replace(verdict, message=verdict.message.replace(f"{folder}{os.sep}", ""))
            for verdict in verdicts_in(folder, exercises, conditions)
        ]


def unpack(path, folder):
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            member.filename = member.filename.replace("\\", "/")  # As some Windows tools write it.
            if member.filename.lower().endswith(".py"):
                archive.extract(member, folder)
    return folder


def grade_all(submissions, exercises, conditions, jobs):
    """The verdicts of each submission, in order, as they become known."""
    grade_one = functools.partial(grade, exercises=exercises, conditions=conditions)
    if jobs == 1:
        yield from map(grade_one, submissions)
    else:
        with ProcessPoolExecutor(jobs, PROCESSES) as workers:
            yield from workers.map(grade_one, submissions)
