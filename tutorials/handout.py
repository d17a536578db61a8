"""Make the hand-out: the course and minidynamo's source, without any solutions.

python tutorials/handout.py course.zip    # or the name of a new folder
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from grading import snapshots
from grading.exercises import TUTORIALS, everything, exercises_of

CHECKOUT = TUTORIALS.parent

# A list of what goes in, so that nothing that merely lies in the clone can leak.
CONTENTS = """
LICENSE MANIFEST.in Makefile pyproject.toml setup.py requirements/*.txt examples/*.py
minidynamo/**/* codegen/**/* runtime/**/* docs/**/*
tutorials/README.md tutorials/[0-9][0-9]_*.py tutorials/check.py tutorials/course.py
tutorials/pyproject.toml tutorials/setup.py tutorials/grading/*.py tutorials/**/checks/*.py
tutorials/nano/README.md tutorials/nano/demos.py tutorials/nano/steps.py
""".split()

README = """\
# Build your own torch.compile

You need CPython 3.11 to 3.14 and a C compiler. In this folder:

```sh
python3 -m venv .venv
source .venv/bin/activate           # on Windows: .venv/Scripts/activate
pip install -e .                    # minidynamo, and PyTorch
python tutorials/01_tour.py         # the first chapter: read it, and run it
python tutorials/check.py 1         # check your answers to its exercises
python tutorials/check.py --step 1  # check the first step of your own compiler
```

On Linux that brings 3 GB of CUDA. Without an NVIDIA GPU, first install
[PyTorch for the CPU](https://pytorch.org/get-started/locally/).

[The course](tutorials/README.md) says how to go on, also in a notebook on a hosted service, where
you install nothing yourself. You write your compiler in `tutorials/exercises/nano.py`, in
[ten steps](tutorials/nano/README.md). Hand in `tutorials/exercises/` and `tutorials/labs/`.
[The manual](docs/index.md) describes minidynamo, whose source is here for you to read.
"""

IN_A_NOTEBOOK = """\
Without a terminal, run `import course`. Then `course.edit("{name}")` gives you the exercises in a \
cell that saves them, and `course.check({number})` checks them. Both also take `step=` or `lab=`. \
`course.demo(N)` shows what your nano can do after step N. On a hosted service, download the \
folder `exercises/` before you leave.\
"""


def files():
    for pattern in CONTENTS:
        for path in CHECKOUT.glob(pattern):
            is_built = path.suffix in (".pyc", ".so", ".pyd")
            is_hidden = any(part.startswith(".") for part in path.relative_to(CHECKOUT).parts)
            if path.is_file() and not is_built and not is_hidden:
                yield path


def blank(path):
    """An exercise as it was committed, since the lecturer may have filled in this copy."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):  # This is no clone.
        command = ["git", "show", f"HEAD:./{path.name}"]
        committed = subprocess.run(command, cwd=path.parent, capture_output=True, check=True).stdout
        if committed.splitlines() != path.read_bytes().splitlines():
            print(f"Your changes to {path.name} are left out, since they are not committed.")
        return committed
    return path.read_bytes()


def notebook_of(chapter, url):
    import jupytext

    text = chapter.read_text(encoding="utf-8").replace('SOURCE = ""', f"SOURCE = {json.dumps(url)}")
    ending = IN_A_NOTEBOOK.format(name=chapter.stem, number=int(chapter.name[:2]))
    notebook = jupytext.reads(f"{text}\n# %% [markdown]\n# {ending}\n", "py:percent")
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    return jupytext.writes(notebook, "ipynb")


def fill(folder, options):
    contents = {path: path.read_bytes() for path in files()}
    contents[CHECKOUT / "README.md"] = README.encode()
    for path in dict.fromkeys(exercise.answers for exercise in everything()):
        contents[path] = blank(path)
    for step in range(options.snapshots + 1):
        source = snapshots.source_after(step)
        contents[snapshots.HANDED_OUT / snapshots.name_of(step)] = source.encode()
    for chapter in TUTORIALS.glob("[0-9][0-9]_*.py"):
        contents[chapter.with_suffix(".ipynb")] = notebook_of(chapter, options.url).encode()
    for path, content in contents.items():
        copy = folder / path.relative_to(CHECKOUT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("destination", type=Path, help="a new folder, or a new .zip file")
    parser.add_argument("--url", default="", help="where notebooks will find the .zip file")
    steps = {"type": int, "choices": range(exercises_of("step")[-1].number + 1), "default": 0}
    parser.add_argument("--snapshots", **steps, metavar="N", help="add nano after steps 1 to N")
    options = parser.parse_args()
    destination = options.destination
    if destination.exists():
        parser.error(f"{destination} exists already")
    if options.url and not options.url.startswith(("https://", "http://", "file://")):
        parser.error("--url must start with https://, http:// or file://")

    with tempfile.TemporaryDirectory() as scratch:
        made = Path(scratch, "minidynamo-course")
        try:
            fill(made, options)
            if destination.suffix == ".zip":
                made = shutil.make_archive(str(made), "zip", scratch, made.name)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(made, destination)
        except ModuleNotFoundError as error:
            sys.exit(f"{sys.executable} has no {error.name}, which `make handout` installs.")
        except OSError as error:
            sys.exit(f"The hand-out could not be made: {error}")
    print(f"The hand-out is {destination}")


if __name__ == "__main__":
    main()
