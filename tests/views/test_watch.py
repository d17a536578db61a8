"""`watch`: what each call really ran, as data and as text."""

import pytest
import torch
from torch import nn

import minidynamo
from minidynamo.views.explanation import DIAGRAMS, STAGES


@pytest.fixture(autouse=True)
def fresh_start():
    minidynamo.reset()


def greet(name):
    print(name)


def branch(a, b):
    greet("you")
    if b.sum() < 0:
        b = b * -1
    return a.sin() * b


def resume(offset):
    return f"resume_branch_at_line_{branch.__code__.co_firstlineno + offset}"


def test_each_call_tells_what_was_tried_what_failed_and_what_ran():
    compiled, x = minidynamo.compile(branch, backend="numpy"), torch.ones(3)
    with minidynamo.watch() as calls:
        for inputs in [(x, x), (x, x), (x, x), (x, -x), (x.double(), x)]:
            torch.testing.assert_close(compiled(*inputs), branch(*inputs))
    compiled(x, x)
    first, second, _, other_side, wider = calls
    assert len(calls) == 5 and calls[-1].resumes == wider.resumes == [resume(1), resume(4)]
    assert other_side.resumes == [resume(1), resume(3)]
    assert [each.is_hit for each in first.segments + second.segments] == [False] * 3 + [True] * 3
    assert all(call.is_compiled for call in calls)

    (helper,) = first.segments[0].callees
    assert helper.name == "greet" and not helper.is_compiled
    last = wider.segments[-1]
    assert ([each.entry for each in last.tried], last.entry.entry) == ([0], 1)
    assert (last.failures[0].subject, last.failures[0].new) == ("a.dtype", "torch.float64")

    text = str(calls)
    assert text.startswith("5 calls: 4 graphs, 2 graph breaks")
    assert "Calls 2 to 3: branch (test_watch.py:" in text
    assert "greet: ran uncompiled: it has nothing to do with tensors" in text
    assert "entry 0 missed: a.dtype was torch.float32, is now torch.float64" in str(wider)


def test_code_that_was_compiled_before_the_block_has_every_view():
    compiled, x = minidynamo.compile(nn.Linear(3, 3), backend="numpy"), torch.ones(3)
    compiled(x)
    with minidynamo.watch() as calls:
        compiled(x)
    assert str(calls[0]) == "call of Linear\n    call of Linear: hit entry 0, ran graph_0"
    assert "before the watching began" in calls.diagram("aten").source
    assert calls.graph_count == 1 and calls[0].segments[0].is_hit
    assert "F.linear(" in calls.text("graph") and "ran 1×" in calls.diagram("frames").source
    assert all(calls.text(stage) for stage in STAGES)
    assert all(b"<svg" in calls.diagram(stage).pipe("svg") for stage in DIAGRAMS)


def test_a_graph_that_raises_is_told_and_the_record_survives():
    compiled = minidynamo.compile(lambda x, index: x[index] + 1)
    with pytest.raises(IndexError), minidynamo.watch() as calls:
        compiled(torch.ones(2), torch.tensor([0]))
        compiled(torch.ones(2), torch.tensor([5]))
    good, bad = calls
    assert (good.raised, good.is_compiled) == (None, True)
    assert (bad.raised, bad.is_compiled) == ("IndexError", False)
    assert "which raised, so it ran again uncompiled\n    raised IndexError" in str(bad)


def test_a_block_without_calls_is_empty():
    with minidynamo.watch() as calls:
        torch.ones(2).sin()
    assert list(calls) == [] and str(calls).startswith("0 calls: 0 graphs")
    assert all("nothing reached" in calls.diagram(stage).source for stage in DIAGRAMS)


def test_a_long_loop_of_breaks_is_told_in_a_few_lines():
    def loop(x):
        for _ in range(50):
            x = x + 1
            minidynamo.graph_break()
        return x

    with minidynamo.watch() as calls:
        assert minidynamo.compile(loop)(torch.zeros(1)) == 50
    assert len(calls[0].segments) > 100 and len(str(calls).splitlines()) < 30
