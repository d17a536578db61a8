"""Past a limit, code promptly runs uncompiled, and the reason names the limit."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_same

import minidynamo
from minidynamo import events

MILLION = list(range(10**6))


def endless():
    while True:
        yield 1


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def nest(x, depth):
    return nest(x, depth - 1) + 1 if depth else x


def a_billion_turns(x):
    """It is left early, but the tracer cannot know that until it gets there."""
    total = 0
    for turn in range(10**9):
        total += turn
        if turn == 10**6:
            return x + total


def a_billion_turns_with_an_op(x):
    for turn in range(10**9):
        x = x + 1
        if turn == 20_000:
            return x


def an_endless_generator(x):
    return x + sum(itertools.islice(endless(), 10**6))


def a_list_of_a_million(x):
    return x + sum(MILLION) + len([each for each in MILLION])


def a_million_calls(x):
    return x + fibonacci(28)


def deep_calls(x):
    return nest(x, 150)


def one_element_at_a_time(x):
    series = np.zeros(50_000)
    for at in range(1, len(series)):
        series[at] = series[at - 1] * 0.5 + 1
    return x + series[-1].item()


LIMITS = {
    a_billion_turns: "max_loop_turns",
    a_billion_turns_with_an_op: "max_loop_turns",
    an_endless_generator: "max_(loop_turns|instructions)",  # Whichever comes first.
    a_list_of_a_million: "max_container_items",
    a_million_calls: "max_instructions",
    deep_calls: "max_inline_depth",
}


def run_past_limit(program, limit):
    record = []
    with events.listening(record.append, is_watching=False):
        got = minidynamo.compile(program, backend="eager")(torch.ones(3))
    assert_same(got, program(torch.ones(3)))
    reasons = [getattr(event, "reason", "") for event in record]
    assert any(re.search(f"config.{limit}", reason) for reason in reasons), (program, reasons)


@pytest.mark.parametrize("program", LIMITS, ids=lambda program: program.__name__)
@pytest.mark.needs("polyfills")
def test_a_lowered_limit_is_named(program):
    with minidynamo.config.patch(max_loop_turns=50, max_instructions=50_000, max_inline_depth=70):
        run_past_limit(program, LIMITS[program])


def test_a_full_graph_ends_and_the_next_begins():
    def program(x):
        return x.add(1).mul(2).add(3).mul(4).add(5)

    with minidynamo.config.patch(max_graph_nodes=2):
        run_past_limit(program, "max_graph_nodes")
    assert minidynamo.stats().graphs == 2


@pytest.mark.needs("arrays")
def test_a_long_loop_over_single_numbers_is_left_whole_to_python():
    with minidynamo.config.patch(max_loop_turns=50):
        run_past_limit(one_element_at_a_time, "max_loop_turns")
    assert minidynamo.stats().frames == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a process")
def test_the_default_limits_hold_under_a_cap_on_time_and_memory():
    script = """
import resource
from tracer.test_limits import LIMITS, run_past_limit
in_use = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
for program, limit in LIMITS.items():
    run_past_limit(program, limit)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True)
