"""Call a function in a process of its own, which may loop, crash or print without end.

This guards against mistakes. It is no sandbox: the function can do whatever its caller can.
"""

import contextlib
import faulthandler
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# A fork starts with torch already imported. Windows has none, and macOS's libraries forbid it.
PROCESSES = multiprocessing.get_context("spawn" if sys.platform in ("darwin", "win32") else "fork")
HAS_GROUPS = hasattr(os, "killpg")
MOST_PRINTED = 20 * 2**20
MOST_KEPT = 50_000
MOST_MEMORY = 4 * 2**30


@dataclass(frozen=True)
class Outcome:
    result: object
    """What the function returned, or None if it did not."""
    stopped_for: str | None
    """Why it had to be stopped: "time" or "printing"."""
    exit_code: int
    printed: str
    stack: str
    """Where it was when it crashed or was stopped, as `faulthandler` writes that."""


def isolated(function, *arguments, seconds):
    """The function must return something that JSON can hold, other than None."""
    with tempfile.TemporaryDirectory(prefix="check-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        process = PROCESSES.Process(target=child, args=(folder, seconds, function, arguments))
        process.start()
        try:
            stopped_for = wait(process, folder / "printed", seconds)
        finally:
            end(process)
        result = None
        with contextlib.suppress(OSError, ValueError):
            result = json.loads((folder / "result").read_bytes())
        printed, stack = (start_of(folder / each) for each in ("printed", "stack"))
        return Outcome(result, stopped_for, process.exitcode, printed, stack)


def wait(process, printed, seconds):
    deadline = time.monotonic() + seconds
    while process.is_alive():
        if time.monotonic() > deadline:
            return "time"
        if printed.exists() and printed.stat().st_size > MOST_PRINTED:
            return "printing"
        process.join(0.05)
    return None


def end(process):
    """End the process, and all that it has started."""
    process.terminate()  # It writes down its stack.
    process.join(1)
    process.kill()
    if HAS_GROUPS:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.join()


def start_of(path):
    if not path.exists():
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(MOST_KEPT) + ("\n[and more]\n" if file.read(1) else "")


def child(folder, seconds, function, arguments):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    printed = os.open(folder / "printed", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(printed, 1)
    os.dup2(printed, 2)
    sys.stdout = sys.stderr = os.fdopen(printed, "w", 1, "utf-8", "backslashreplace")
    stack = os.open(folder / "stack", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    if HAS_GROUPS:
        os.setsid()
        faulthandler.register(signal.SIGTERM, stack, all_threads=False, chain=True)
        signal.alarm(math.ceil(seconds) + 10)  # In case the parent is killed first.
        limit_resources()
    (folder / "work").mkdir()
    os.chdir(folder / "work")

    result = function(*arguments)
    (folder / "result").write_text(json.dumps(result), encoding="utf-8")
    with contextlib.suppress(Exception):  # The function may have closed or replaced it.
        sys.stdout.flush()
    os._exit(0)  # Without waiting for its threads.


def limit_resources():
    """A list that grows for ever then ends in a MemoryError, and a crash leaves no core file."""
    import resource  # Windows has none.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError, ValueError):  # Not Linux, or the limit is lower already.
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + MOST_MEMORY,) * 2)
