"""`record_function` ends no graph, unless the profiler is there to show its label."""

import torch
from harness import check
from torch.profiler import profile, record_function

import minidynamo


def labelled(x):
    with record_function("first"):
        y = x.sin()
    return record_function("second")(torch.cos)(y)


def test_a_label_is_no_break():
    check(labelled, torch.ones(2), backend="numpy")


def test_the_profiler_sees_the_labels():
    compiled, x = minidynamo.compile(labelled), torch.ones(2)
    compiled(x)
    with profile() as heard:
        compiled(x)
    assert {"first", "second"} <= {each.name for each in heard.events()}
    story = minidynamo.explain(labelled)(x)
    assert (story.graph_count, story.graph_break_count) == (1, 0)


def test_a_block_with_a_break_is_entered_for_real():
    def noisy(x):
        y = x + 1
        with record_function("block"):
            print(y)
            return y * 2

    check(noisy, torch.ones(2), graphs=2, breaks=None)
