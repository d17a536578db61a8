"""Compare many random programs with eager, and print each failure, shrunken.

    PYTHONPATH=tests python -m fuzz.campaign 0 100000

Program N is the same on every run, so a campaign resumes from the last seed that it printed. The
programs are those of `test_programs.py`, but drawn straight from a seed, since Hypothesis takes
about as long to draw a program as minidynamo does to compile it.
"""

import argparse
import ast
import faulthandler
import gc
import random
import re
import signal
import time
import traceback

from fuzz.comparison import compare
from fuzz.programs import write_program


class TooSlow(BaseException):
    """The compiler hangs, or shrinking has made a loop endless."""


def give_up(*_):
    raise TooSlow


def failure_of(source, backend):
    """None, or the kind of the failure and its full text."""
    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, 3)
    try:
        compare(source, backend)
    except (Exception, TooSlow) as error:
        differing = re.match(r"call\[\d+\]\['(.*?)'\]", str(error))
        kind = type(error).__name__, differing[1] if differing else str(error).partition("\n")[0]
        return kind, "".join(traceback.format_exception(error, limit=-4))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return None


def smaller(source):
    """The program without one statement, or with one statement or expression cut to a part."""
    tree = ast.parse(source)
    for parent in list(ast.walk(tree)):
        for field, value in ast.iter_fields(parent):
            for index, node in enumerate(value if isinstance(value, list) else [value]):
                if isinstance(node, ast.stmt):
                    choices = [[], getattr(node, "body", None)]
                elif isinstance(node, ast.expr) and not isinstance(node, ast.Attribute):
                    parts = ast.iter_child_nodes(node)
                    choices = [[part] for part in parts if isinstance(part, ast.expr)]
                else:
                    continue
                if isinstance(node, ast.stmt) and len(value) == 1:
                    choices[0] = None if isinstance(node, ast.Pass) else [ast.Pass()]
                for choice in choices:
                    if choice is not None:
                        many = isinstance(value, list)
                        changed = value[:index] + choice + value[index + 1 :] if many else choice[0]
                        setattr(parent, field, changed)
                        yield ast.unparse(tree)
                        setattr(parent, field, value)


def shrink(source, kind, backend="eager"):
    """Cut the program for as long as it fails in the same way."""
    position = 0
    while position < len(candidates := list(smaller(source))):
        for position in range(position, len(candidates)):
            failure = failure_of(candidates[position], backend)
            if failure and failure[0] == kind:
                source = candidates[position]
                break
        else:
            break
    return source


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    exact = "one that rounds as eager does, since numbers are compared exactly"
    parser.add_argument("--backend", default="eager", choices=["eager", "aten"], help=exact)
    parser.add_argument("--size", type=int, default=4, help="the most statements, and calls")
    options = parser.parse_args()
    faulthandler.enable()
    gc.freeze()  # Or each collection below would walk all of torch.
    failures, started = 0, time.process_time()
    for count, seed in enumerate(range(options.first, options.stop), 1):
        source = write_program(random.Random(seed), options.size)
        if failure := failure_of(source, options.backend):
            failures += 1
            if failure[0][0] != "TooSlow":
                source = shrink(source, failure[0], options.backend)
                failure = failure_of(source, options.backend) or failure
            print(f"FAILED seed {seed}\n{source}\n{failure[1]}", flush=True)
        if count % 20 == 0:
            gc.collect()  # Dead programs are full of cycles, and `reset` visits those that linger.
        if count % 500 == 0 or seed + 1 == options.stop:
            each = (time.process_time() - started) / count * 1000
            done = f"seeds {options.first} to {seed}: {count} programs, {failures} failed"
            print(f"{done}, {each:.1f} ms each", flush=True)
    return failures > 0


if __name__ == "__main__":
    raise SystemExit(main())
