"""Time fused kernels against eager and torch.compile.

    python benchmarks/fused_kernels.py [--device cuda] [--only TEXT] [--no-peer] [--dynamic]

All rivals run in this one process, in turns, and each is first checked against eager.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from harness import (
    Row,
    assert_close,
    geometric_mean,
    interleave,
    print_header,
    print_row,
    print_rows,
)
from programs import MEMORY_BOUND, PROGRAMS, WIDTH, Program
from rivals import Compiler, choose_rivals, chosen_names, parse_options, strictly

import minidynamo
from minidynamo.codegen.support.buffers import allocate
from minidynamo.tensors.operators import tensors_in

ROWS = {
    "cpu": {"cache-sized": 512, "large": 16384},
    "cuda": {"small": 64, "cache-sized": 2048, "large": 65536},
}
SMALL_ROWS = (2, 8)

Times = dict[str, float]


def race(
    program: Program, rows: int, rivals: dict[str, Compiler], seconds: float, device: str
) -> Times:
    """The seconds per call of eager and of each rival."""
    minidynamo.reset()
    torch.manual_seed(0)
    with torch.device(device):
        inputs = program.inputs(rows)
    functions = {"eager": program.function}
    functions |= {name: compile(program.function) for name, compile in rivals.items()}
    expected = None
    for name, function in functions.items():
        copies = [tensor.clone() for tensor in inputs]
        results = tensors_in(function(*copies))
        observed = results + [each for each in copies if each._version > 0]
        if expected is None:
            expected = observed
        else:  # A sum over many rows is exact to a share of its terms, not of its own small value.
            assert_close(name, observed, expected, tolerance=2e-3 if rows > 4096 else 2e-4)
    del expected, observed, results, copies
    calls = {name: functools.partial(each, *inputs) for name, each in functions.items()}
    return interleave(calls, seconds, device)


def speeds(times: list[Times], rival: str) -> list[float]:
    return [each["eager"] / each[rival] for each in times]


def print_means(title: str, times: list[Times], rivals: Sequence[str]) -> None:
    means = [geometric_mean(speeds(times, rival)) for rival in rivals]
    print_row([f"**{title}**", "", *(f"**{mean:.2f}**" for mean in means)])


def speed_rows(
    programs: dict[str, Program], rivals: dict[str, Compiler], seconds: float, device: str
) -> Iterator[Row]:
    results: dict[str, Times] = {}
    for size, rows in ROWS[device].items():
        print_header([f"speed over eager, {size}: {rows * WIDTH:,} elements", "eager, ms", *rivals])
        for name, program in programs.items():
            times = results[f"{name}, {size}"] = race(program, rows, rivals, seconds, device)
            ratios = (f"{times['eager'] / times[rival]:.2f}" for rival in rivals)
            print_row([name, f"{times['eager'] * 1e3:.3f}", *ratios])
        print_means("geometric mean", list(results.values())[-len(programs) :], list(rivals))
    everything = list(results.values())
    print_means("geometric mean of all sizes", everything, list(rivals))

    mean = {rival: geometric_mean(speeds(everything, rival)) for rival in rivals}
    yield Row(
        "Default backend, kernels' geometric mean",
        f"{mean['default']:.2f} times eager",
        "eager",
        mean["default"],
        2.1,
    )
    speed, name = min(zip(speeds(everything, "default"), results, strict=True))
    least = 0.95 if device == "cpu" else 0.9
    yield Row("Default backend, its worst kernel", name, "eager", speed, least)
    if {"C", "Inductor"} <= set(rivals):
        yield Row(
            "C target, kernels' geometric mean",
            f"{mean['C']:.2f} times eager",
            f"Inductor: {mean['Inductor']:.2f} times eager",
            mean["C"] / mean["Inductor"],
            1.2,
        )


def small_row(programs: dict[str, Program], default: Compiler, seconds: float) -> Row:
    titles = [
        f"{rows * WIDTH:,} elements: {who}" for rows in SMALL_ROWS for who in ("eager", "default")
    ]
    print_header(["µs per call", *titles])
    worst = []
    for name, program in programs.items():
        pairs = [race(program, rows, {"default": default}, seconds, "cpu") for rows in SMALL_ROWS]
        print_row([name, *(f"{time * 1e6:.1f}" for pair in pairs for time in pair.values())])
        worst += [(1e6 * pair["default"], 1e6 * pair["eager"], name) for pair in pairs]
    ours, eager, name = max(worst, key=lambda each: each[0] - each[1])
    measure = "Default backend, most time added under 2^14 elements"
    return Row(measure, f"{ours - eager:+.1f} µs: {name}", "eager and 3 µs", (eager + 3) / ours, 1)


def bandwidth_row(programs: dict[str, Program], c: Compiler, seconds: float) -> Row:
    """A kernel must read each input and write each result once. The target is a copy into memory
    that is in use. A copy into a new tensor also waits for Linux to clear it, as kernels do."""
    rows = ROWS["cpu"]["large"]
    source, target = torch.randn(rows, WIDTH), torch.zeros(rows, WIDTH)
    copies = {
        "old": lambda: target.copy_(source),
        "new": lambda: allocate(source.shape, source.stride(), source.dtype).copy_(source),
    }
    print_header(["memory-bound, in C", "GB/s", "share of a copy", "of a copy into a new tensor"])
    shares = []
    for name, program in programs.items():
        minidynamo.reset()
        inputs, function = program.inputs(rows), c(program.function)
        versions = [tensor._version for tensor in inputs]
        moved = sum(tensor.nbytes for tensor in (*tensors_in(function(*inputs)), *inputs))
        moved += sum(x.nbytes for x, old in zip(inputs, versions, strict=True) if x._version > old)
        times = interleave({"C": functools.partial(function, *inputs), **copies}, seconds)
        ours = moved / times["C"] / 1e9
        old, new = (2 * source.nbytes / times[copy] / 1e9 for copy in copies)
        print_row([name, f"{ours:.1f}", f"{ours / old:.0%}", f"{ours / new:.0%}"])
        shares.append((ours / old, ours, old, name))
    share, ours, old, name = min(shares)
    measure = "C target, its worst memory-bound kernel"
    return Row(measure, f"{ours:.1f} GB/s: {name}", f"a copy: {old:.1f} GB/s", share, 0.8)


def rows(words: Sequence[str] | None = ()) -> list[Row]:
    options = parse_options(__doc__, 0.4, words)
    rivals, seconds = choose_rivals(options), options.seconds
    chosen = {name: PROGRAMS[name] for name in chosen_names(options, PROGRAMS)}
    with strictly(), torch.no_grad():
        found = list(speed_rows(chosen, rivals, seconds, options.device))
        if options.device == "cpu":
            found.insert(2, small_row(chosen, rivals["default"], seconds / 2))
        bound = {name: each for name, each in chosen.items() if name in MEMORY_BOUND}
        if bound and "C" in rivals:
            found.append(bandwidth_row(bound, rivals["C"], seconds))
    return found


if __name__ == "__main__":
    print_rows(rows(None))
