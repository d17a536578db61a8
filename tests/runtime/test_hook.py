import threading

import torch
from harness import Graphs, of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.tracing import FrameCompiled


def helper(x):
    return x.sin()


def test_the_hook_is_only_on_inside_compiled_calls():
    minidynamo.compile(lambda x: x + 1)(torch.ones(1))
    helper(torch.ones(1))
    assert minidynamo.stats().frames == 1


def test_callees_of_uncompiled_code_are_compiled_but_libraries_are_not_started_on():
    def function(x):
        exec("")  # With a break, this makes the frame run uncompiled.
        return torch.nn.Softplus()(helper(x))

    with events.recording() as record:
        minidynamo.compile(function)(torch.ones(1))
    assert [frame.name for frame in of_kind(record, FrameCompiled)] == ["helper"]


def test_printing_a_tensor_compiles_none_of_torchs_helpers():
    with events.recording() as record:
        minidynamo.compile(lambda x: print(x.mean()))(torch.ones(2))
    assert {frame.location.filename for frame in of_kind(record, FrameCompiled)} == {__file__}


def test_another_thread_is_not_hooked():
    def function(x):
        thread = threading.Thread(target=helper, args=(x,))
        thread.start()
        thread.join()
        return x + 1

    graphs = Graphs()
    minidynamo.compile(function, backend=graphs)(torch.ones(1))
    assert len(graphs) == 1 and "sin" not in graphs[0].code
