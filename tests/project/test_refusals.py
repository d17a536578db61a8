"""An interpreter that the runtime does not fit, or a missing runtime, gets a clear message."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

# Lines that make this interpreter look like one that is not supported.
DISGUISES = {
    "3.10": "sys.version_info = (3, 10, 14, 'final', 0)",
    "3.15": "sys.version_info = (3, 15, 0, 'final', 0)",
    "free-threaded": "sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1",
    "PyPy": "sys.implementation.name = 'pypy'",
}
ENTRANCES = {
    "setup.py": "sys.argv[1:] = ['--version']; runpy.run_path('setup.py', run_name='__main__')",
    "import": "import minidynamo",
}


def error_of(program, *options, cwd):
    command = [sys.executable, "-B", *options, "-c", program]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode != 0
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("interpreter", DISGUISES)
def test_another_interpreter_is_refused(interpreter, entrance):
    lines = ["import runpy, sys, sysconfig", DISGUISES[interpreter], ENTRANCES[entrance]]
    error = error_of("\n".join(lines), cwd=CHECKOUT)
    assert "supports CPython 3.11, 3.12, 3.13 and 3.14" in error
    assert "free-threaded" in error


def test_an_unbuilt_checkout_says_how_to_build(unbuilt_checkout):
    # Without `site`, the editable install cannot lend its runtime to the copy.
    error = error_of("import minidynamo", "-S", cwd=unbuilt_checkout)
    assert error.startswith("ImportError")
    assert "has not been built" in error and "pip install" in error and "start.py setup" in error
