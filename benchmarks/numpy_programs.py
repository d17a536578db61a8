"""NumPy programs under the default backend, against plain NumPy on one thread.

    python benchmarks/numpy_programs.py [--rivals auto c Numba torch.compile] [rod softmax ...]

The programs are those of scientific_programs.py, many of which are loops, and array_programs.py.
Each figure is plain NumPy's time over the rival's. A star marks loops written for Numba.
"""

import argparse
import contextlib
import copy
import functools
import io
import multiprocessing
import operator
import os
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

import array_programs
import numpy as np
import scientific_programs
import torch
from harness import Row, describe_machine, geometric_mean, print_header, print_row, print_rows

import minidynamo

SETS = {"scientific": scientific_programs.PROGRAMS, "whole-array": array_programs.PROGRAMS}
THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
# glibc keeps the memory that is freed, so no rival pays for page faults.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34)}

FIRST_CALLS, FIRST_SECONDS = 10, 2
"""A first call may take as long as this many plain ones, and this many seconds more."""


def with_numba(function):
    import numba

    return numba.njit(array_programs.LOOPS.get(function.__name__, function), cache=True)


RIVALS = {
    "auto": minidynamo.compile,
    "c": functools.partial(minidynamo.compile, backend="c"),
    "Numba": with_numba,
    "torch.compile": torch.compile,
}


@dataclass(frozen=True)
class Result:
    name: str
    plain: float
    speeds: dict[str, float]
    """Of each rival that gets the right answer."""
    first_calls: dict[str, float]

    @property
    def allowance(self):
        return FIRST_CALLS * self.plain + FIRST_SECONDS


def timed(function, arguments, clock=time.process_time):
    """Many programs write to their arguments, so each call gets a copy, made off the clock."""
    arguments, start = copy.deepcopy(arguments), clock()
    results = function(*arguments)
    seconds = clock() - start
    return results if isinstance(results, tuple) else (results,), seconds


def measure(name, function, arguments, rivals, seconds):
    (expected, _), ready, first_calls = timed(function, arguments), {"NumPy": function}, {}
    for rival in rivals:
        try:
            compiled = RIVALS[rival](function)
            results, first_calls[rival] = timed(compiled, arguments, time.perf_counter)
            for got, want in zip(results, expected, strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
            ready[rival] = compiled
        except Exception as error:
            if rival in ("auto", "c"):
                raise
            print(f"{rival} on {name}: {str(error)[:200]!r}", file=sys.stderr)
    samples, order, end = {rival: [] for rival in ready}, [*ready], time.perf_counter() + seconds
    while len(samples["NumPy"]) < 7 or time.perf_counter() < end:
        order.append(order.pop(0))  # So that the machine's moods hit all alike.
        for rival in order:
            samples[rival].append(timed(ready[rival], arguments)[1])
    plain = samples.pop("NumPy")
    speeds = {x: statistics.median(map(operator.truediv, plain, samples[x])) for x in samples}
    return Result(name, statistics.median(plain), speeds, first_calls)


def measure_set(title, programs, rivals, seconds):
    print_header([f"{title} program", "NumPy, ms", *rivals, f"first call of {rivals[0]}, s"])
    results = []
    for name, program in programs.items():
        results.append(result := measure(name, *program, rivals, seconds))
        cells = [f"{result.speeds[x]:.2f}" if x in result.speeds else "fails" for x in rivals]
        if "Numba" in result.speeds and name in array_programs.LOOPS:
            cells[rivals.index("Numba")] += "\\*"
        first = f"{result.first_calls[rivals[0]]:.2f}" if rivals[0] in result.speeds else ""
        print_row([name, f"{result.plain * 1e3:.3g}", *cells, first])
    columns = [[each.speeds[x] for each in results if x in each.speeds] for x in rivals]
    print_row(
        ["Geometric mean", "", *(f"{geometric_mean(x):.2f}" if x else "" for x in columns), ""]
    )
    return results


def measure_all(names, rivals, seconds):
    """The results of each set, and the tables that were printed."""
    warnings.simplefilter("ignore", UserWarning)  # The peers' advice would tear the table apart.
    with contextlib.redirect_stdout(io.StringIO()) as tables:
        print(f"{describe_machine()}.")
        results = {}
        for title, programs in SETS.items():
            if chosen := {name: programs[name] for name in programs if name in names or not names}:
                results[title] = measure_set(title, chosen, rivals, seconds)
    return results, tables.getvalue()


def on_one_thread(names=(), rivals=("auto",), seconds=1.0):
    """BLAS and malloc read their settings when a process starts, so this starts one."""
    settings = dict.fromkeys(THREAD_COUNTS, "1") | KEEP_MEMORY
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, settings), ProcessPoolExecutor(1, context) as process:
        results, tables = process.submit(measure_all, names, list(rivals), seconds).result()
    print(tables, end="")
    return results


def rows_of(results):
    everything = [result for found in results.values() for result in found]
    rows = []
    for title, found in results.items():
        mean = geometric_mean(result.speeds["auto"] for result in found)
        measure = f"{len(found)} {title} NumPy programs, one thread, geometric mean"
        rows.append(Row(measure, f"{mean:.2f} times NumPy", "NumPy", mean, 1.2))
    worst = min(everything, key=lambda result: result.speeds["auto"])
    rows.append(Row("NumPy programs, the worst", worst.name, "NumPy", worst.speeds["auto"], 0.9))
    slowest = max(everything, key=lambda result: result.first_calls["auto"] / result.allowance)
    first, allowed = slowest.first_calls["auto"], slowest.allowance
    peer = f"{FIRST_CALLS} plain calls and {FIRST_SECONDS} s: {allowed:.2f} s"
    ours = f"{first:.2f} s: {slowest.name}"
    return [*rows, Row("NumPy programs, the slowest first call", ours, peer, allowed / first, 1)]


def rows():
    return rows_of(on_one_thread())


def main():
    names = [name for programs in SETS.values() for name in programs]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("programs", nargs="*", help=f"any of {', '.join(names)}")
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=["auto"])
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing for each program")
    options = parser.parse_args()
    if unknown := set(options.programs) - set(names):
        parser.error(f"there is no program {', '.join(sorted(unknown))}")
    results = on_one_thread(options.programs, options.rivals, options.seconds)
    if "auto" in options.rivals:
        print_rows(rows_of(results))


if __name__ == "__main__":
    main()
