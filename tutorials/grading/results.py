"""The points of a class, as data for JSON and as a table."""

import collections
import json
import textwrap

FORMAT = "minidynamo grades 1"


def results_of(grades, exercises, conditions):
    """`grades` has, for the name of each submission, a verdict for each exercise."""
    return {
        "format": FORMAT,
        "seed": conditions.seed,
        "time_limit": conditions.seconds,
        "possible": len(exercises),
        "parts": dict(collections.Counter(exercise.part for exercise in exercises)),
        "submissions": [result_of(name, exercises, each) for name, each in grades.items()],
    }


def result_of(name, exercises, verdicts):
    parts, checks = collections.Counter(), []
    for exercise, verdict in zip(exercises, verdicts, strict=True):
        points = int(verdict.status == "passed")
        parts[exercise.part] += points
        checks.append(
            {
                "exercise": exercise.label,
                "name": exercise.name,
                "points": points,
                "status": verdict.status,
                "message": verdict.message,
            }
        )
    return {"name": name, "points": parts.total(), "parts": dict(parts), "checks": checks}


def may_replace(path):
    """Whether writing here loses nothing but earlier results."""
    try:
        return not path.read_bytes() or json.loads(path.read_bytes())["format"] == FORMAT
    except FileNotFoundError:
        return path.parent.is_dir()
    except (OSError, ValueError, LookupError, TypeError):
        return False


def printable(text):
    """Names and messages come from students, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def table(results):
    headings = [part.replace("step ", "s").replace("lab ", "L") for part in results["parts"]]
    rows = [["submission", *headings, "total"]]
    rows.append(["(possible)", *results["parts"].values(), results["possible"]])
    for each in results["submissions"]:
        rows.append([printable(each["name"]), *each["parts"].values(), each["points"]])
    first, *widths = (max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, map(str, cells), widths)])
        for name, *cells in rows
    )


def messages(submission):
    """Why points were lost. Exercises that lost them for one reason share its message."""
    reasons = collections.defaultdict(list)
    for check in submission["checks"]:
        if not check["points"]:
            reasons[check["status"], check["message"]].append(check["exercise"])
    lines = [printable(submission["name"])] if reasons else []
    for (status, message), labels in reasons.items():
        lines.append(textwrap.fill(f"  {', '.join(labels)}: {status}", 100, subsequent_indent="  "))
        lines += [" " * 6 + printable(line) for line in message.splitlines()]
    return "\n".join(lines)
