"""How pip installs the course: `minidynamo_course/` is a small copy of the clone or the hand-out.

It has the same `tutorials/` and `runtime/`, so that nothing needs to know where it runs.
"""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

CHECKOUT = Path(__file__).resolve().parents[1]
LEFT_OUT = shutil.ignore_patterns(".*", "__pycache__", "build", "out", "*.egg-info", "*.ipynb")

ENTRANCE = '''\
"""Hands over to the real `course`, in the folder that it shares with the exercises and checks."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("minidynamo_course") / "tutorials"))
del sys.modules["course"]
importlib.import_module("course")
'''


class CopyTheCourse(build_py):
    def run(self):
        package = Path(self.build_lib, "minidynamo_course")
        shutil.rmtree(package, ignore_errors=True)  # What an earlier build has left.
        for folder in ("tutorials", "runtime"):
            shutil.copytree(CHECKOUT / folder, package / folder, ignore=LEFT_OUT)
        package.with_name("course.py").write_text(ENTRANCE, encoding="utf-8")


setup(py_modules=["course"], cmdclass={"build_py": CopyTheCourse})
