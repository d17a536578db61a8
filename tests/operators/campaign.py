"""Compare many random tensor programs with eager, and print each failure, shrunken.

    PYTHONPATH=tests python -m operators.campaign 0 2000 --backends auto numpy c --log campaign.log

The log has a line for each program. Give it again, and the campaign resumes; a program that
crashed the process then counts as failed.
"""

import argparse
import dataclasses
import faulthandler
import functools
import gc
import os
import re
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch
from comparer import ROUNDING, Snapshot, assert_same
from harness import of_kind
from operators.observation import map_tensors, observe
from operators.programs import Input, draw_program

import minidynamo
from minidynamo import events
from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.tiles import cost, tile_programs
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.lowering import GraphNotLowered, GraphPartitioned
from minidynamo.events.tracing import Fallback, GraphBreak, GraphCaptured

LEAST_TOLERANCE = 2e-4
"""A float64 result may have been a float32 on its way."""


def as_if_large(patch, scale):
    """Make small tensors take the paths of large ones."""
    if scale != "as it is":
        for name, value in {"TILE_BYTES": 0, "LEAST_TILE": 10, "GRAIN": 1}.items():
            patch.setattr(tile_programs, name, value)
        patch.setattr(cost, "GRAIN", 1)
    if scale == "split reductions":
        patch.setattr(Kernel, "is_split", property(lambda kernel: bool(kernel.reduced)))


def compare(program, backend):
    """Assert that the program does the same compiled. Returns words for what it exercised."""
    minidynamo.reset()
    compiled = minidynamo.compile(program.function(), backend=backend, dynamic=program.dynamic)
    with events.recording() as record, pytest.MonkeyPatch.context() as patch:
        as_if_large(patch, program.scale)
        with minidynamo.config.patch(strict=True):
            for growth in program.growths:
                _compare_call(program, compiled, growth)
    assert not of_kind(record, Fallback), "a frame fell back to eager"
    exercised = {
        "whole": of_kind(record, GraphCaptured)
        and not of_kind(record, GraphBreak | GraphNotLowered),
        "kernels": of_kind(record, KernelGenerated),
        "backward": of_kind(record, GraphPartitioned),
    }
    return [word for word, happened in exercised.items() if happened]


def _compare_call(program, compiled, growth):
    rehearsal, eager = program.rehearse(growth), program.function()

    def run(function, **options):
        seen = observe(function, *program.arguments(growth, **options), order=program.order)
        if rehearsal.has_close_calls:  # Any of the rivals may get the gradient, but never a NaN.
            seen["gradients"] = map_tensors(torch.isfinite, seen["gradients"])
        return seen

    # A gradient is as coarse as the coarsest tensor that it came through.
    dtypes = {each.dtype for each in rehearsal.values.values() if each.requires_grad}
    least = max([LEAST_TOLERANCE, *(ROUNDING[dtype][0] for dtype in dtypes)])
    tolerances = {kind: (max(pair[0], least),) * 2 for kind, pair in ROUNDING.items()}
    truth = functools.cache(lambda: Snapshot(run(eager, true=1, is_precise=True)))
    agree = functools.partial(assert_same, where="", tolerances=tolerances, scaled=True)
    want, true = run(eager), 255
    try:
        if any(each.dtype == "bool" for each in program.inputs):
            agree(want, run(eager, true=1))
    except AssertionError:  # Some of eager's own kernels take a bool to be 0 or 1.
        want, true = run(eager, true=1), 1
    agree(run(compiled, true=true), want, truth=truth)


def failure_of(program, backend):
    """The kind of the failure and its full text, or None and what the program exercised."""
    try:
        return None, " ".join(compare(program, backend))
    except AssertionError as error:
        return re.sub(r"\d+", "", str(error).partition(":")[0]), str(error)
    except Exception as error:
        return type(error).__name__, "".join(traceback.format_exception(error, limit=-6))


def smaller(program):
    """The program with one thing less: an option, a result, a statement, or a trait of an input."""
    yield from (program.but(dynamic=False), program.but(scale="as it is"), program.but(order=1))
    for name in program.returned:
        yield program.but(returned=(name,))
    for statement in program.statements[::-1]:
        for operand in dict.fromkeys(statement.operands):
            yield _without(program, statement, operand)
    yield program.but(inputs=program.inputs[:-1])
    for place, each in enumerate(program.inputs):
        for trait in ("dtype", "layout", "filling", "gradient"):
            plain = dataclasses.replace(each, **{trait: getattr(Input, trait)})
            yield program.but(inputs=(*program.inputs[:place], plain, *program.inputs[place + 1 :]))
    for size in sorted({size for each in program.inputs for size in each.shape if size > 3}):
        for less in (3, size // 2):
            shapes = (tuple(less if n == size else n for n in x.shape) for x in program.inputs)
            inputs = (dataclasses.replace(x, shape=s) for x, s in zip(program.inputs, shapes))
            yield program.but(inputs=tuple(inputs))


def _without(program, dropped, operand):
    """What read the result of the dropped statement reads one of its operands."""

    def renamed(name):
        return operand if name == dropped.name else name

    statements = tuple(
        dataclasses.replace(each, choices={role: renamed(x) for role, x in each.choices.items()})
        for each in program.statements
        if each is not dropped
    )
    returned = tuple(dict.fromkeys(map(renamed, program.returned)))
    return program.but(statements=statements, returned=returned)


def shrink(program, fails):
    """Cut the program for as long as it is fair and `fails(program)`."""
    position, has_shrunk = 0, False
    while position < len(candidates := list(smaller(program))):
        candidate = candidates[position]
        if candidate != program and candidate.inputs and candidate.is_fair() and fails(candidate):
            program, has_shrunk = candidate, True
        else:
            position += 1
    return shrink(program, fails) if has_shrunk else program


def try_seed(seed, backend):
    """Returns the words for the log."""
    program = draw_program(seed)
    kind, text = failure_of(program, backend)
    if kind is None:
        return f"passed {text}"
    program = shrink(program, lambda candidate: failure_of(candidate, backend)[0] == kind)
    options = f"order={program.order}, dynamic={program.dynamic}, scale={program.scale!r}"
    lines = [f"FAILED seed {seed} on {backend}: {options}", *map(repr, program.inputs)]
    print(*lines, program.source, failure_of(program, backend)[1], "", sep="\n", flush=True)
    return "failed"


def read_log(path):
    """The words for each backend and seed. A line without any is that of a crash."""
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return {(line[0], int(line[1])): line[2:] or ["failed"] for line in lines if line}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    backends = ["auto", "numpy", "c", "triton", "aten"]
    parser.add_argument("--backends", nargs="+", default=["auto"], choices=backends)
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="to resume from")
    options = parser.parse_args(arguments)
    seeds, done = range(options.first, options.stop), read_log(options.log)
    with options.log.open("a") as log:
        for backend in options.backends:
            for seed in (seed for seed in seeds if (backend, seed) not in done):
                print(f"\n{backend} {seed}", end=" ", file=log, flush=True)
                words = try_seed(seed, backend)
                print(words, end="", file=log, flush=True)
                done[backend, seed] = words.split()
            counts = Counter(word for seed in seeds for word in done[backend, seed])
            coverage = ", ".join(
                f"{counts[word]} {word}" for word in ("whole", "kernels", "backward")
            )
            print(
                f"{backend}: {len(seeds)} programs, {counts['failed']} failed ({coverage})",
                flush=True,
            )
    return int(any("failed" in done[name, seed] for name in options.backends for seed in seeds))


if __name__ == "__main__":
    faulthandler.enable()
    gc.freeze()  # Or each collection would walk all of torch.
    raise SystemExit(main())
