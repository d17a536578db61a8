"""Run checks on a file of answers, and say for each how that went."""

import bdb
import importlib
import importlib.util
import random
import re
import signal
import sys
import traceback
from dataclasses import dataclass, replace

import numpy
import torch

import minidynamo
from grading import isolation

LONGEST_MESSAGE = 4000


@dataclass(frozen=True)
class Verdict:
    status: str
    """One of "passed", "not started", "failed", "missing", "crashed" and "timed out"."""
    message: str = ""
    printed: str = ""


@dataclass(frozen=True)
class Conditions:
    seed: int = 0
    seconds: float | None = 60
    """The time limit. With None, checks run in this process, where a debugger can reach them."""


def prepare(exercises):
    """Do once, before any fork, what each check would otherwise do again."""
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    torch.testing.assert_close(*torch.ones(2))  # Its first call imports hundreds of modules.
    modules = ["course", "minidynamo.extend", "numpy.random"]
    if len({exercise.part for exercise in exercises}) > 1:
        modules += ["networkx", "torch._dynamo"]  # Slow, and only some checks need them.
    for name in modules:
        importlib.import_module(name)


def verdicts(exercises, path, conditions):
    """A verdict for each of the exercises, whose answers are all in one file."""
    loading = attempt(None, path, conditions)  # If that never ends, wait for it only once.
    if loading.status == "passed":
        yield from (attempt(exercise, path, conditions) for exercise in exercises)
    else:
        refusal = replace(loading, message=f"{path.name} does not load:\n{loading.message}")
        yield from (refusal for _ in exercises)


def attempt(exercise, path, conditions):
    if conditions.seconds is None:
        return Verdict(*run(exercise, path, conditions.seed))
    outcome = isolation.isolated(run, exercise, path, conditions.seed, seconds=conditions.seconds)
    if outcome.result:
        return Verdict(*outcome.result, outcome.printed)
    if outcome.stopped_for == "time":
        status, message = "timed out", f"it did not end within {conditions.seconds:g} seconds"
    elif outcome.stopped_for == "printing":
        status, message = "failed", f"it printed more than {isolation.MOST_PRINTED >> 20} MB"
    elif outcome.exit_code < 0:
        status, message = "crashed", f"Python died: {signal.strsignal(-outcome.exit_code)}"
    else:
        status, message = "crashed", f"Python exited with status {outcome.exit_code}, too early"
    if place := re.search(rf'{re.escape(path.name)}", (line \d+ in \S+)', outcome.stack):
        message += f", at {place[1]}"
    return Verdict(status, message, outcome.printed)


def load(path, role):
    """Import a file afresh, and leave no `__pycache__` beside it."""
    specification = importlib.util.spec_from_file_location(
        f"{role}_{path.stem}", path.with_suffix(".py")
    )
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    exec(compile(path.read_bytes(), path, "exec", optimize=0), vars(module))
    return module


def seed_all(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def run(exercise, path, seed):
    """The status and the message. Without an exercise, only load the answers."""
    torch.set_num_threads(1)
    minidynamo.reset()
    try:
        with minidynamo.config.patch(strict=True):
            seed_all(seed)
            answers = load(path, "answers")
            if exercise:
                seed_all(seed)  # Again, since the answers may have set a seed of their own.
                getattr(load(exercise.checks, "checks"), f"check_{exercise.name}")(answers)
    except (Exception, SystemExit) as error:
        return diagnose(error, path)
    return "passed", ""


def diagnose(error, path):
    while isinstance(error, minidynamo.MinidynamoError) and error.__cause__:
        error = error.__cause__  # The answer ran inside the compiler.
    frames = traceback.extract_tb(error.__traceback__)
    yours = [frame for frame in frames if frame.filename == str(path)]
    if isinstance(error, NotImplementedError) and not error.args:
        blanks = [f"write `{frame.name}`, at line {frame.lineno}" for frame in yours]
        return "not started", blanks[-1] if blanks else ""
    if isinstance(error, bdb.BdbQuit):
        return "failed", "it stopped at a breakpoint, and a debugger needs --debug"
    lines = traceback.format_list(yours[-3:]) + traceback.format_exception_only(error)
    message = "".join(lines).removeprefix("AssertionError: ").rstrip()
    return "failed", message[:LONGEST_MESSAGE] + (" ..." if message[LONGEST_MESSAGE:] else "")
