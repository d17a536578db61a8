"""Check your answers to the exercises, which you write in tutorials/exercises/.

python tutorials/check.py 3    # one chapter
python tutorials/check.py      # all of them
"""

import argparse
import importlib.util
import sys
import textwrap
import traceback
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
CHAPTERS = {int(path.name[:2]): path.name for path in sorted(FOLDER.glob("exercises/[0-9]*.py"))}


def load(path):
    specification = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def verdict(check, path):
    """How the answers in a file fare in one check: "passed", "not started" or "FAILED", and why."""
    import minidynamo  # Not at the top, so that a mistyped command is refused at once.

    minidynamo.reset()
    try:
        with minidynamo.config.patch(strict=True):
            check(load(path))
    except Exception as error:
        cause = error
        while isinstance(cause, minidynamo.MinidynamoError) and cause.__cause__:
            cause = cause.__cause__  # The answer ran inside the compiler.
        if isinstance(cause, NotImplementedError) and not cause.args:
            return "not started", ""
        frames = traceback.extract_tb(cause.__traceback__)
        yours = [frame for frame in frames if frame.filename == str(path)]
        lines = traceback.format_list(yours[-3:]) + traceback.format_exception_only(cause)
        return "FAILED", "".join(lines).removeprefix("AssertionError: ").rstrip()
    return "passed", ""


def verdicts(chapter, folder):
    """For each exercise of a chapter: its name, its verdict, and the reason for a failure."""
    checks = load(FOLDER / "checks" / CHAPTERS[chapter])
    for name, check in vars(checks).items():
        if name.startswith("check_"):
            yield name.removeprefix("check_"), *verdict(check, FOLDER / folder / CHAPTERS[chapter])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("chapters", nargs="*", type=int, metavar="chapter", help="its number")
    parser.add_argument("--solutions", action="store_true", help="check solutions/ instead")
    options = parser.parse_args()
    if unknown := sorted(set(options.chapters) - CHAPTERS.keys()):
        parser.error(f"there is no chapter {unknown[0]}; they are 1 to {max(CHAPTERS)}")

    folder, passed = "solutions" if options.solutions else "exercises", []
    for chapter in options.chapters or CHAPTERS:
        print(f"tutorials/{folder}/{CHAPTERS[chapter]}")
        for number, (name, word, reason) in enumerate(verdicts(chapter, folder), 1):
            print(f"  {chapter}.{number} {name}: {word}")
            if reason:
                print(textwrap.indent(reason, " " * 6))
            passed.append(word == "passed")
    print(f"{sum(passed)} of {len(passed)} passed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
