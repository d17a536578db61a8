"""Time fused kernels against eager and torch.compile, and print the tables of docs/benchmarks.md.

    python benchmarks/kernels.py [--device cuda] [--only TEXT] [--no-peer] [--dynamic]

All rivals run in this one process, in turns, and each is first checked against eager.
"""

import argparse
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from harness import (
    assert_close,
    describe_machine,
    geometric_mean,
    interleave,
    print_header,
    print_row,
)
from programs import PROGRAMS, WIDTH, Block

import minidynamo
from minidynamo.codegen import check_available
from minidynamo.errors import BackendUnavailableError

ROWS = {"cpu": {"cache-sized": 512, "large": 16384}, "cuda": {"cache-sized": 2048, "large": 65536}}

Compiler = Callable[[Any], Any]


def choose_rivals(options: argparse.Namespace) -> dict[str, Compiler]:
    compile = functools.partial(minidynamo.compile, fullgraph=True, dynamic=False)
    rivals: dict[str, Compiler] = {"default": compile}
    if options.device == "cpu":
        try:
            check_available("c")
            rivals["C"] = functools.partial(compile, backend="c")
        except BackendUnavailableError as error:
            print(f"Without C or Inductor: {error}")
            options.peer = False
    for name in list(rivals) if options.dynamic else ():
        rivals[f"{name}, dynamic"] = functools.partial(rivals[name], dynamic=True)
    if options.peer:
        rivals["Inductor"] = functools.partial(torch.compile, dynamic=False)
    return rivals


def race(
    function: Any, inputs: tuple[torch.Tensor, ...], rivals: dict[str, Compiler], seconds: float
) -> dict[str, float]:
    """Each rival's speed over eager's, and eager's own time under "eager"."""
    minidynamo.reset()
    functions = {"eager": function} | {name: compile(function) for name, compile in rivals.items()}
    expected = None
    for name, each in functions.items():
        copies = [tensor.clone() for tensor in inputs]
        observed = each(*copies), copies
        expected = expected or observed
        # A sum over many rows is exact to a share of its terms, not of its own small value.
        assert_close(
            name, observed, expected, tolerance=2e-3 if inputs[0].numel() > 2**22 else 2e-4
        )
    del expected, observed, copies
    calls = {name: functools.partial(each, *inputs) for name, each in functions.items()}
    times = interleave(calls, seconds, inputs[0].device.type)
    return {name: times["eager"] / times[name] for name in rivals} | {"eager": times["eager"]}


def report(name: str, result: dict[str, float], rivals: dict[str, Compiler]) -> None:
    print_row([name, f"{result['eager'] * 1e3:.2f}", *(f"{result[each]:.2f}" for each in rivals)])


def report_means(name: str, results: list[dict[str, float]], rivals: dict[str, Compiler]) -> None:
    means = [geometric_mean(result[each] for result in results) for each in rivals]
    print_row([f"**{name}**", "", *(f"**{mean:.2f}**" for mean in means)])


def run(options: argparse.Namespace) -> None:
    rivals, device = choose_rivals(options), options.device
    chosen = {name: each for name, each in PROGRAMS.items() if options.only.lower() in name.lower()}
    print(f"{describe_machine(device)}. Speed over eager, in float32: higher is better.")
    everything = []
    for size, rows in ROWS[device].items() if chosen else ():
        print_header([f"{size}: {rows * WIDTH:,} elements", "eager, ms", *rivals])
        results = []
        for name, program in chosen.items():
            torch.manual_seed(0)
            inputs = tuple(tensor.to(device) for tensor in program.inputs(rows))
            results.append(race(program.function, inputs, rivals, options.seconds))
            report(name, results[-1], rivals)
        report_means("geometric mean", results, rivals)
        everything += results

    print_header(["summary", "eager, ms", *rivals])
    if everything:
        report_means("geometric mean of all kernels", everything, rivals)
        print_row(["slowest", "", *(f"{min(r[each] for r in everything):.2f}" for each in rivals)])
    block = "GPT-2 block, 2 x 512 tokens"
    if options.only.lower() in block.lower():
        tokens = torch.randn(2, 512, 768, device=device)
        report(block, race(Block().to(device), (tokens,), rivals, 5 * options.seconds), rivals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=list(ROWS), default="cpu")
    parser.add_argument("--only", default="", help="a part of the names of the programs to run")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="skip torch.compile")
    parser.add_argument("--dynamic", action="store_true", help="add rivals with symbolic sizes")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each race lasts")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        sys.exit(0)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ.setdefault("MINIDYNAMO_CACHE_DIR", folder)
        with minidynamo.config.patch(strict=True):
            run(options)


if __name__ == "__main__":
    main()
