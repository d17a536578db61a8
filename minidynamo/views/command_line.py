"""`minidynamo run script.py`: run a script as Python would, then tell what it compiled."""

import argparse
import atexit
import builtins
import contextlib
import os
import sys
import types
from collections import Counter
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path

import minidynamo
from minidynamo import events
from minidynamo.events import Event, PhaseTimed
from minidynamo.events.lowering import GraphNotLowered, RanEagerly
from minidynamo.events.tracing import Fallback
from minidynamo.plugins import NAMES
from minidynamo.views import files, folding, text
from minidynamo.views.entries import counted
from minidynamo.views.explanation import Views
from minidynamo.views.listings import quote
from minidynamo.views.step_recording import SegmentTraced


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("minidynamo", description="A readable torch.compile.")
    parser.add_argument("--version", action="version", version=minidynamo.__version__)
    run = parser.add_subparsers(required=True, dest="command").add_parser(
        "run",
        help="run a script as Python would, and tell what it compiled",
        usage="minidynamo run [-h] [--report FILE] [--dump DIR] [--reveal] script.py [args ...]",
        allow_abbrev=False,
    )
    run.add_argument("--report", metavar="FILE", help="write the HTML report to this file")
    run.add_argument("--dump", metavar="DIR", help="write the generated code to this folder")
    run.add_argument(
        "--reveal", action="store_true", help="write outside strings, data and paths there too"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="the script and its own arguments")
    options = parser.parse_args(arguments)
    command = options.script[options.script[:1] == ["--"] :]
    if not command:
        run.error("the script is missing")

    with contextlib.ExitStack() as stack:
        try:  # All that can be wrong with the arguments comes out before the script starts.
            source = Path(command[0]).read_bytes()
            report = None if options.report is None else writable(options.report, command[0])
            if options.dump is not None:
                stack.enter_context(minidynamo.dump(options.dump, reveal=options.reveal))
        except (OSError, ValueError) as error:
            run.error(str(error))
        calls = stack.enter_context(minidynamo.watch()) if report else None
        summarise_at_exit(calls, report, options.reveal)
        return run_script(source, command)


def writable(name: str, script: str) -> Path:
    """The report's path, which stays the same if the script changes directory."""
    path = Path(name).absolute()
    if path.exists() and path.samefile(script):
        raise ValueError(f"the report would overwrite the script {script!r}")
    files.check_replaceable(path, "html")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write the report to {name!r}")
    return path


def run_script(source: bytes, command: list[str]) -> int:
    """`runpy` would leave its own frames in a traceback, and take `__main__` away at the end."""
    filename = os.path.join(os.getcwd(), command[0])
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", filename)
    vars(module).update(
        __file__=filename, __loader__=loader, __builtins__=builtins, __cached__=None
    )
    sys.argv = command
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(filename))
    try:  # Given bytes, `compile` heeds a BOM, a coding line and any line endings.
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(theirs), theirs)
        return 1
    return 0


def summarise_at_exit(calls: Views | None, report: Path | None, reveal: bool) -> None:
    """By then the script's threads and exit handlers have run, and its exit status is settled."""
    record, process = list[Event](), os.getpid()

    def keep(event: Event) -> None:
        if not isinstance(event, SegmentTraced | RanEagerly):  # Large, and one for each call.
            record.append(event)

    def tell(message: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # The script may have closed the stream.
            print(f"minidynamo: {message}", file=sys.__stderr__)

    def finish() -> None:
        if os.getpid() != process:  # A child that the script forked ends here too.
            return
        tell(summary(Views(record)))
        if calls is not None and report:
            try:
                tell(f"wrote {calls.save(report, reveal=reveal)}")
            except OSError as error:
                tell(f"cannot write the report: {error}")

    events.subscribers.add(keep)
    atexit.register(finish)


def summary(views: Views) -> str:
    if not views.events:
        return "nothing was compiled; a script asks for that with minidynamo.compile"
    seconds = sum(phase.seconds for phase in views.of_kind(PhaseTimed))
    lines = [f"break at {quote(x.stack[-1])}\n    {x.reason}" for x in views.break_reasons]
    causes = Counter(
        (event.frame, folding.shorten(failure.subject))
        for event in views.recompiles
        for failure in event.failures[:1]
    )
    for (frame, subject), count in causes.items():
        lines.append(f"{counted(count, 'recompile')} of {frame}: {subject} changed")
    lines += text.describe_all(views, Fallback, GraphNotLowered)
    heading = f"{views.summary}; compiled in {seconds:.2f} s"
    return text.section(heading, dict.fromkeys(lines))


NAMES["main"] = main
