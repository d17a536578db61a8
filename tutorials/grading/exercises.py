"""The list of all that can be checked. It is read off the files of checks, and imports no torch."""

import re
from dataclasses import dataclass
from pathlib import Path

TUTORIALS = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Exercise:
    """One function `check_NAME(answers)`, which is worth one point."""

    kind: str
    """Of its part of the course: "chapter", "step" or "lab"."""
    number: int
    position: int
    name: str
    checks: Path
    answers: Path
    """The file that the student fills in."""
    solution: Path

    @property
    def part(self):
        return str(self.number) if self.kind == "chapter" else f"{self.kind} {self.number}"

    @property
    def label(self):
        return f"{self.part}.{self.position}"


def files_of(kind):
    """For each file of checks: itself, the student's file, and the solution."""
    if kind == "step":
        for checks in sorted(TUTORIALS.glob("nano/checks/[0-9]*.py")):
            yield checks, TUTORIALS / "exercises" / "nano.py", TUTORIALS / "nano" / "nano.py"
    elif kind == "lab":
        labs = TUTORIALS / "labs"
        for checks in sorted(labs.glob("checks/lab*.py")):
            yield checks, labs / checks.name, labs / "solutions" / checks.name
    else:
        for checks in sorted(TUTORIALS.glob("checks/[0-9]*.py")):
            yield checks, *(TUTORIALS / each / checks.name for each in ("exercises", "solutions"))


def checks_in(path):
    return re.findall(r"^def check_(\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)


def exercises_of(kind, numbers=()):
    """Those of the given chapters, steps or labs, or else of all. Files may share a number."""
    parts = {}
    for checks, answers, solution in files_of(kind):
        number = int(re.search(r"\d+", checks.name)[0])
        part = parts.setdefault(number, [])
        for name in checks_in(checks):
            part.append(Exercise(kind, number, len(part) + 1, name, checks, answers, solution))
    for number in numbers:
        if number not in parts:
            raise LookupError(f"there is no {kind} {number}; they are 1 to {len(parts)}")
    return [exercise for number in dict.fromkeys(numbers) or parts for exercise in parts[number]]


def everything():
    return [*exercises_of("chapter"), *exercises_of("step"), *exercises_of("lab")]
