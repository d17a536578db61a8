"""Check your answers, which you write in tutorials/exercises/ and tutorials/labs/.

python tutorials/check.py 3           # the exercises of one chapter
python tutorials/check.py             # those of all chapters
python tutorials/check.py --lab 1     # a lab
python tutorials/check.py --step 4    # a step of nano

python tutorials/check.py --snapshot 4    # if you are stuck: nano after that step, in a new file

Or grade a class, as docs/teaching.md describes:

python tutorials/check.py --submissions FOLDER --json grades.json
"""

import argparse
import itertools
import json
import random
import sys
import textwrap
from pathlib import Path

from grading import results, snapshots
from grading.exercises import TUTORIALS, everything, exercises_of


def between(low, high, kind):
    def number(text):
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    return number


def chapter(text):
    return int(text.rstrip("ab"))  # 8a and 8b are checked together.


def folder(text):
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def existing(text):
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text).resolve()


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("chapters", nargs="*", type=chapter, help="their numbers")
    for kind in ("step", "lab"):
        explained = f"these {kind}s, or with no number all"
        add(f"--{kind}", nargs="*", type=int, action="extend", metavar="N", help=explained)
    add("--all", action="store_true", help="all chapters, steps and labs")
    add("--snapshot", type=int, metavar="N", help="write nano as it is after a step beside yours")
    whose = parser.add_mutually_exclusive_group().add_argument
    whose("--solutions", action="store_true", help="check the solutions instead")
    whose("--answers", type=existing, metavar="PATH", help="check this folder, or this one file")
    whose("--submissions", type=folder, metavar="FOLDER", help="grade each folder or zip in it")
    add("--seed", type=between(0, 2**32 - 1, int), help="of the inputs: 0, or for a class random")
    limit = {"type": between(0.01, 86_400, float), "default": 60, "metavar": "SECONDS"}
    add("--time-limit", **limit, help="for each check (default: 60)")
    add("--debug", action="store_true", help="check in this process, so that breakpoint() works")
    add("--json", metavar="FILE", help="write a class's results there too, or with - print them")
    add("--jobs", type=between(1, 60, int), default=1, help="submissions to grade at a time")
    return parser


def chosen(options):
    wanted = {"chapter": options.chapters or None, "step": options.step, "lab": options.lab}
    wanted = {kind: numbers for kind, numbers in wanted.items() if numbers is not None}
    if options.all or (options.submissions and not wanted):
        return everything()
    wanted = wanted or {"chapter": []}
    return [each for kind, numbers in wanted.items() for each in exercises_of(kind, numbers)]


def objection_to(options, exercises):
    if options.solutions and not all(each.solution.exists() for each in exercises):
        return "this copy of the course has no solutions"
    if options.answers and options.answers.is_file():
        if len({each.answers for each in exercises}) > 1:
            return "--answers is one file, so choose the steps, the chapter or the lab that it has"
    if options.json and not options.submissions:
        return "--json needs --submissions"
    if options.debug and options.submissions:
        return "--debug is for one student's answers: use it with --answers"
    if options.json not in (None, "-") and not results.may_replace(Path(options.json)):
        return f"{options.json} is not a new file in an existing folder, nor earlier results"
    return None


def file_of(exercise, options):
    from grading.submissions import find

    if options.answers:
        is_folder = options.answers.is_dir()
        return find(exercise.answers.name, options.answers) if is_folder else options.answers
    path = exercise.solution if options.solutions else exercise.answers
    if not path.exists():
        raise LookupError(f"there is no {path}")
    return path


def check_one_student(exercises, options, conditions):
    from grading.verdicts import Verdict, verdicts

    passed = 0
    for _, group in itertools.groupby(exercises, lambda each: each.answers):
        group = list(group)
        try:
            path = file_of(group[0], options)
        except (LookupError, OSError) as error:
            found = [Verdict("missing", str(error))] * len(group)
        else:
            print(path if options.answers else path.relative_to(TUTORIALS.parent).as_posix())
            found = verdicts(group, path, conditions)
        previous = None
        for exercise, verdict in zip(group, found, strict=True):
            show(exercise, verdict, is_repeated=verdict is previous)
            passed, previous = passed + (verdict.status == "passed"), verdict
    print(f"{passed} of {len(exercises)} passed")
    return 0 if passed == len(exercises) else 1


def show(exercise, verdict, is_repeated):
    if verdict.printed and not is_repeated:
        print(verdict.printed.rstrip("\n"))
    word = verdict.status if verdict.status in ("passed", "not started") else verdict.status.upper()
    print(f"  {exercise.label} {exercise.name}: {word}", flush=True)
    if verdict.message and not is_repeated:
        print(textwrap.indent(verdict.message, " " * 6), flush=True)


def grade_a_class(exercises, options, conditions):
    from grading.submissions import grade_all, submissions_in

    paths, grades = submissions_in(options.submissions), {}
    if not any(path.is_dir() or path.suffix.lower() == ".zip" for path in paths):
        sys.exit(
            f"{options.submissions} has no folder or zip file, and there should be one for each "
            "student. For the answers of one student, use --answers."
        )
    graded = grade_all(paths, exercises, conditions, options.jobs)
    for path, verdicts in zip(paths, graded, strict=True):
        grades[path.name] = verdicts
        print(f"{len(grades)} of {len(paths)}: {results.printable(path.name)}", file=sys.stderr)
    found = results.results_of(grades, exercises, conditions)
    if options.json == "-":
        print(json.dumps(found, indent=2))
        return 0
    messages = filter(None, map(results.messages, found["submissions"]))
    print(*messages, results.table(found), f"Graded with --seed {conditions.seed}", sep="\n\n")
    if options.json:
        Path(options.json).write_text(json.dumps(found, indent=2) + "\n", encoding="utf-8")
    return 0


def main():
    sys.stdout.reconfigure(errors="backslashreplace")
    parser = make_parser()
    options = parser.parse_args()
    try:
        if options.snapshot is not None:
            return snapshots.write_snapshot(options.snapshot, TUTORIALS / "exercises")
        exercises = chosen(options)
    except (LookupError, OSError) as error:
        parser.error(str(error))
    if objection := objection_to(options, exercises):
        parser.error(objection)
    if options.seed is None:
        options.seed = random.randrange(1, 10**6) if options.submissions else 0

    try:  # Not at the top, so that a mistyped command is refused before torch is imported.
        from grading.verdicts import Conditions, prepare
    except ModuleNotFoundError as error:
        sys.exit(f"{sys.executable} has no {error.name}. The README says how to install it.")
    prepare(exercises)
    conditions = Conditions(options.seed, None if options.debug else options.time_limit)
    command = grade_a_class if options.submissions else check_one_student
    return command(exercises, options, conditions)


if __name__ == "__main__":
    sys.exit(main())
