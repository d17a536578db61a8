"""What the benchmarks share: timing rivals side by side, checking them, and printing tables."""

import ctypes
import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

BATCH_SECONDS = 0.02
"""A rival is called for about this long before the next takes its turn."""


@dataclass(frozen=True)
class Row:
    """One line of the table of targets. Each benchmark script offers `rows()`, which gives some."""

    measure: str

    ours: str
    peer: str
    """What was measured, with its unit. The peer also has its name: "Dynamo: 18 µs"."""

    ratio: float
    """How many times better we are than the peer, so that more is always better."""

    target: float
    """The least ratio that is good enough."""

    @property
    def met(self) -> bool:
        return self.ratio >= self.target


def print_rows(rows: Iterable[Row]) -> None:
    print_header(["measure", "minidynamo", "peer", "times better", "target", "met"], text_columns=3)
    for row in rows:
        figures = f"{row.ratio:.2f}", f"{row.target:g}", "yes" if row.met else "**no**"
        print_row([row.measure, row.ours, row.peer, *figures])


def progress(text: str) -> None:
    """Say what is running, apart from the tables, which go to the standard output."""
    print(f"... {text}", file=sys.stderr, flush=True)


def keep_freed_memory() -> None:
    """glibc returns large blocks to Linux, which has to clear each page when it is used again. That
    flatters whoever makes fewer temporaries, and by an amount that depends on the machine."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, most_mapped_blocks = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, -1)
        mallopt(most_mapped_blocks, 0)


def interleave(
    rivals: Mapping[str, Callable[[], object]], seconds: float = 1.0, device: str = "cpu"
) -> dict[str, float]:
    """The seconds per call of each rival: the median of its batches, after warming up.

    They take turns, each round in another order, so that the machine's moods hit all alike.
    """

    def batch(function: Callable[[], object], calls: int) -> float:
        _wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            function()
        _wait(device)
        return (time.perf_counter() - start) / calls

    calls = {
        name: math.ceil(BATCH_SECONDS / min(batch(function, 1) for _ in range(3)))
        for name, function in rivals.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    names, rounds, end = list(rivals), 0, time.perf_counter() + seconds
    while rounds < 5 or time.perf_counter() < end:
        first = rounds % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(batch(rivals[name], calls[name]))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _wait(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def assert_close(name: str, actual: Any, expected: Any, tolerance: float = 2e-4) -> None:
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{name}: {text}"
    )


def geometric_mean(ratios: Iterable[float]) -> float:
    return statistics.geometric_mean(ratios)


def print_row(cells: Sequence[object]) -> None:
    """A row of a Markdown table, at once, so that the table shows the progress."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(cells: Sequence[str], text_columns: int = 1) -> None:
    print()
    print_row(cells)
    print_row(["---" if place < text_columns else "---:" for place in range(len(cells))])


def describe_machine(device: str = "cpu") -> str:
    processor = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        processor = names[0].partition(":")[2].strip() if names else processor
    hardware = f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores"
    if device != "cpu":
        hardware = torch.cuda.get_device_name()
    versions = (
        f"Python {platform.python_version()}, torch {torch.__version__}, NumPy {np.__version__}"
    )
    return f"{hardware}, {torch.get_num_threads()} threads; {versions}"
