"""`MINIDYNAMO_LOGS` and `set_logs`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import events


@pytest.fixture(autouse=True)
def fresh_start():
    minidynamo.reset()
    yield
    minidynamo.set_logs("")


def run_compiled(function, *calls, **options):
    compiled = minidynamo.compile(function, backend="numpy", **options)
    for inputs in calls:
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
    assert minidynamo.stats().graphs > 0


def announce(text):
    print(text)


def program(x, mode):
    announce("starting")
    y = x.sin() + 1 if mode == "sin" else x.cos()
    return y + sum(range(len(x)))


@pytest.mark.parametrize(
    "channel, expected",
    [
        ("trace", "LOAD_ATTR sin"),
        ("bytecode", "RETURN_VALUE"),
        ("timing", " ms"),
        ("graph", "= x.sin()"),
        ("guards", "mode == 'sin'"),
        ("graph_breaks", "Remedy: "),
        ("recompiles", "mode was 'sin', is now 'cos'"),
        ("rewritten", "def program("),
        ("sizes", "x.size(0) == 3"),
        ("aten", "aten.sin.default(x)"),
        ("fusion", "fuses sin, add"),
        ("kernels", "np.sin("),
        ("uncompiled", "announce runs uncompiled"),
    ],
)
def test_each_channel_logs_its_own_events_only(channel, expected, caplog):
    minidynamo.set_logs(channel)
    x = torch.randn(3)
    run_compiled(program, (x, "sin"), (x, "cos"), dynamic=True)
    assert {record.name for record in caplog.records} == {f"minidynamo.{channel}"}
    assert expected in caplog.text


def test_a_break_logs_the_stack_through_all_frames(caplog):
    def inner(x):
        print("100%")
        return x.sin()

    def middle(x):
        return checkpoint(inner, x + 1, use_reentrant=False)

    def outer(x):
        return middle(x) * 2

    minidynamo.set_logs("graph_breaks")
    run_compiled(outer, (torch.randn(3, requires_grad=True),))
    lines = caplog.messages[0].splitlines()
    functions = [line.rpartition(" in ")[2] for line in lines if line.lstrip().startswith("File")]
    assert functions == ["outer", "middle", "inner"]
    assert "checkpoint" in lines[0] and 'print("100%")' in caplog.messages[0]


def test_other_threads_are_logged_too(caplog):
    minidynamo.set_logs(" graph , guards,")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_compiled, lambda x: x.tanh(), (torch.ones(2),)).result()
    assert [record.name for record in caplog.records] == ["minidynamo.graph", "minidynamo.guards"]


def test_with_the_logs_off_nobody_is_watching(caplog):
    minidynamo.set_logs("all")
    assert events.watching()
    minidynamo.set_logs("")
    run_compiled(lambda x: x.tanh(), (torch.ones(2),))
    assert not events.watching() and not caplog.records


def test_bad_names_are_refused():
    with pytest.raises(ValueError, match="unknown log channel 'breaks'; .* graph_breaks, "):
        minidynamo.set_logs("guards,breaks")
    with pytest.raises(TypeError, match="takes a string of names, not list"):
        minidynamo.set_logs(["guards"])
    assert not events.watching()


def run_python(logs):
    program = "import torch, minidynamo; minidynamo.compile(lambda x: x + 1)(torch.ones(2))"
    environment = {**os.environ, "MINIDYNAMO_LOGS": logs}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_environment_variable_logs_to_standard_error():
    done = run_python("graph")
    assert (done.returncode, done.stdout) == (0, "")
    assert done.stderr.count("[minidynamo.graph] ") == 1 and "= x + 1" in done.stderr


@pytest.mark.slow
def test_a_bad_name_in_the_environment_variable_stops_the_import():
    done = run_python("grahp")
    assert done.returncode != 0
    assert "MINIDYNAMO_LOGS: unknown log channel 'grahp'; the channels are trace, " in done.stderr
