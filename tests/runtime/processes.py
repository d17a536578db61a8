import os
import subprocess
import sys
import textwrap

PREAMBLE = "import gc, os, sys, threading, torch, minidynamo\n"


def run_script(source, folder, *options):
    """Run a script in a process of its own, which must end cleanly. Returns the printed words."""
    path = folder / "script.py"
    path.write_text(PREAMBLE + textwrap.dedent(source))
    command = [sys.executable, "-X", "faulthandler", *options, os.fspath(path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=folder)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    return done.stdout.split()
