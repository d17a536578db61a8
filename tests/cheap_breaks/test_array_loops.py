"""What the default backend does with loops of NumPy calls. Nothing here is timed."""

import copy
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from harness import assert_same, collect, name_of, of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import FrameSkipped, GraphBreak, GraphCaptured
from minidynamo.tracer.root import RootFrame

pytestmark = pytest.mark.needs("arrays", "views", "codegen.tiles", "polyfills")

UNPAYING = []
unpaying = collect(UNPAYING)


def grid(size):
    return np.random.default_rng(0).random((size, size)) + size * np.eye(size)


def run(function, *args, calls=2, **options):
    """The events of all calls, and how many frames and segments the last one met."""
    from minidynamo.views.calls import calls_of
    from minidynamo.views.watching import recording_calls

    compiled, record = minidynamo.compile(function, **options), []
    for _ in range(calls):
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with recording_calls() as last, events.recording() as heard:
            got = compiled(*ours)
        assert_same((got, ours), (function(*theirs), theirs))
        record += heard
    frames = [call for outermost in calls_of(last) for call in outermost.walk()]
    return types.SimpleNamespace(
        record=record,
        graphs=of_kind(record, GraphCaptured),
        kernels=of_kind(record, KernelGenerated),
        reasons=[x.reason for x in of_kind(record, GraphBreak) if x.kind == "NO_GAIN"],
        frames=len(frames),
        segments=sum(len(call.segments) for call in frames),
    )


@unpaying
def small_steps(a):
    row = a[0]
    for _ in range(2000):
        row[1:-1] = (row[:-2] + row[2:]) / 2


@unpaying
def triangle(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]


@unpaying
def pivoting(a):
    for k in range(len(a) - 1):
        if (best := k + np.argmax(a[k:, k])) != k:
            a[[k, best]] = a[[best, k]]
        a[k + 1 :, k:] -= np.outer(a[k + 1 :, k] / a[k, k], a[k, k:])


@unpaying
def until_converged(a):
    row = a[0]
    while row.max() > 1e-9:
        row = row * 0.9
    return row


@unpaying
def counted_by_while(a):
    row, time = a[0], 0.0
    while time < 50:
        row, time = row * 0.99 + 0.01, time + 0.1
    return row, time


@unpaying
def binding_its_result(a):
    for k in range(900):
        last = a[k % 7] * k
    return last


@unpaying
def handling_errors(a):
    total = 0
    for k in range(900):
        try:
            total = total + a[k % 7] * (12 // (k % 3))
        except ZeroDivisionError:
            total = total - 1
    return total


@unpaying
def with_masks(a):
    for _ in range(300):
        a[a > 0.5] *= 0.99


@unpaying
def in_a_comprehension(a):
    return np.array([np.sqrt(row * row + 1).sum() for row in a.reshape(-1, 4)])


def norm(row):
    return np.sqrt((row * row).sum())


def clipped(row):
    return row / 2 if norm(row) > 1 else row


def larger(first, second):
    return first if first > second else second


@unpaying
def through_a_helper(a):
    for k in range(500):
        a[k % 5] /= norm(a[k % 5])


@unpaying
def through_a_helper_that_breaks(a):
    for k in range(500):
        a[k % 5] = clipped(a[k % 5])


@unpaying
def through_a_helper_on_numbers(a):
    for k in range(500):
        a[0, 0] = larger(a[0, 0] / 2, a[1, k % 9])


@pytest.mark.parametrize("function", UNPAYING, ids=name_of)
def test_a_loop_that_cannot_pay_is_soon_left_to_numpy(function, monkeypatch):
    traces, begin = [], RootFrame.trace_segment
    monkeypatch.setattr(RootFrame, "trace_segment", lambda x: traces.append(x.trace) or begin(x))
    seen = run(function, grid(40))
    assert len(seen.reasons) >= 1 and "left to NumPy" in seen.reasons[0]
    assert sum(trace.instruction_count for trace in traces) < 8000
    assert len(seen.graphs) < 10
    assert seen.frames <= 3 and seen.segments < 20  # The hook sees no callee of later turns.


def smooth(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


def smooth_until(u, steps):
    time = 0
    while time < steps:
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        time += 1


def smooth_with_history(u, steps):
    history = np.zeros((steps, len(u)))
    for step in range(steps):
        smooth(u, 1)
        history[step] = u[step]
    return history


@pytest.mark.parametrize("function", [smooth, smooth_until, smooth_with_history], ids=name_of)
def test_a_long_loop_with_a_large_body_is_compiled_for_one_turn(function):
    seen = run(function, grid(160), 100)
    assert seen.kernels and not seen.reasons
    assert len(seen.graphs) <= 5
    assert all(len(each.graph_module.graph.nodes) < 25 for each in seen.graphs)
    assert 100 <= seen.segments < 210


def test_a_short_loop_is_unrolled_whether_it_pays_or_not():
    for size in (8, 160):
        seen = run(smooth, grid(size), 5)
        assert (len(seen.graphs), seen.segments) == (1, 1)


def test_turns_too_small_for_a_kernel_each_are_fused_together():
    def swing(x):
        for _ in range(60):
            x = x * 0.5 + 1
        return x

    seen = run(swing, np.ones(50))
    assert seen.kernels and (len(seen.graphs), seen.segments) == (1, 1)


def test_slices_that_change_size_are_not_compiled_for_each():
    def shrink(a):
        for k in range(1, 60):
            a[k:, k:] = (a[k:, k:] + a[:-k, :-k]) * 0.5 - a[k:, :-k] * 0.1

    seen = run(shrink, grid(200))
    assert seen.reasons == [
        "a loop is left to NumPy, since its arrays change size from turn to turn"
    ]
    assert not seen.graphs and seen.segments <= 2


def test_what_surrounds_the_loop_is_compiled():
    def program(a):
        b = np.sqrt(a * a + 1) * 2 - a
        small_steps(b)
        for k in range(900):
            b[0, :3] += k
        return (a - b * b) * a / 3 + 1

    seen = run(program, grid(500))
    assert len(seen.reasons) == 2 and len(seen.kernels) == 2


@pytest.mark.parametrize("sizes", [(8, 160, 8), (160, 8, 160)], ids=str)
def test_the_decision_is_for_arrays_of_about_that_size(sizes):
    def converge(u, steps):
        for _ in range(steps):
            smooth(u, 1)
            if u[1, 1] < 0:
                break

    def in_an_object(owner, steps):
        for _ in range(steps):
            smooth(owner.u, 1)

    for size in sizes:
        owner = types.SimpleNamespace(u=grid(size))
        for function, first in ((smooth, owner.u), (converge, owner.u), (in_an_object, owner)):
            segments = run(function, first, 60).segments
            assert segments >= 60 if size > 8 else segments < 15, (function, size)


@pytest.mark.parametrize("options", [{"fullgraph": True}, {"backend": "eager"}], ids=str)
def test_a_named_backend_or_a_whole_graph_still_captures(options):
    assert run(smooth, grid(8), 30).reasons
    seen = run(smooth, grid(8), 30, **options)
    assert not seen.reasons and (len(seen.graphs), seen.segments) == (1, 1)


def test_a_callee_that_pays_is_compiled_under_a_native_loop():
    def step(u):
        if u[0, 0] > 0:
            smooth(u, 1)

    def program(u):
        for _ in range(20):
            u[0, :2] += 1
            step(u)

    seen = run(program, grid(160))
    assert seen.kernels and seen.frames == 21


def test_a_method_that_pays_is_compiled_if_the_break_moves_up_to_its_call():
    class Simulation(types.SimpleNamespace):
        def step(self):
            smooth(self.u, 1)
            self.time += 0.5

    def program(simulation):
        while simulation.time < 50:
            simulation.step()

    seen = run(program, Simulation(u=grid(160), time=0.0))
    assert seen.kernels and seen.segments >= 99


def test_a_generator_that_cannot_pay_runs_without_the_hook():
    seen = run(lambda a: sum(row @ row for row in a.reshape(-1, 4)), grid(40))
    assert seen.reasons and seen.segments == 1


def test_a_model_that_a_later_turn_calls_is_compiled():
    def model(x):
        return x.sin() + 1

    def program(a, x):
        for k in range(300):
            a[0] = a[k % 4] @ a
            if k == 250:
                x = model(x)
        return x

    seen = run(program, np.eye(4), torch.ones(3))
    assert seen.reasons and any("sin" in each.graph_module.code for each in seen.graphs)


def test_a_small_function_with_breaks_is_left_after_one_call():
    def rescale(x):
        if x.sum() > 0:
            x = x - x.mean()
        return np.sqrt(x * x + 1) * x + 2 if x.max() > 0 else x

    seen = run(rescale, grid(4))
    assert "its graph breaks cost" in of_kind(seen.record, FrameSkipped)[0].reason
    assert seen.segments == 1
    seen = run(rescale, grid(500))
    assert seen.kernels and seen.segments == 3


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_errors_and_warnings_of_a_native_loop_are_the_plain_ones():
    def program(a):
        try:
            for k in range(900):
                a[0] = a[1] / (k - 400) + a[k // 20]
        except IndexError as error:
            return k, error.__traceback__.tb_lineno, sys.exception() is error

    outcomes = []
    for function in (program, minidynamo.compile(program)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcomes.append((function(grid(40)), [(x.lineno, str(x.message)) for x in caught]))
    assert outcomes[0] == outcomes[1] and outcomes[0][1]
    assert any(
        "left to NumPy" in each.reason
        for each in minidynamo.explain(program)(grid(40)).break_reasons
    )


def test_the_hook_is_back_after_a_loop_that_raises():
    def fails(a):
        for k in range(900):
            a[0] = a[k // 20] + 1

    def program(a, x):
        try:
            fails(a)
        except IndexError:
            return x.cos() * 2

    seen = run(program, grid(40), torch.ones(3))
    assert any("cos" in each.graph_module.code for each in seen.graphs)


def test_explain_says_why():
    text = str(minidynamo.explain(small_steps)(grid(40)))
    assert "a loop is left to NumPy, since kernels would save less" in text
    assert "for _ in range(2000):" in text and "the rest of the loop natively" in text
