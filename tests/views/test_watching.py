import gc
import linecache
import threading
import weakref

import pytest
import torch
from harness import of_kind

import minidynamo
from minidynamo import events
from minidynamo.events.kernels import KernelGenerated
from minidynamo.events.tracing import FrameCompiled, GraphBreak
from minidynamo.views.calls import calls_of
from minidynamo.views.guard_records import GuardKind, GuardOrigin
from minidynamo.views.watching import recording_calls

OFFSET = 1


def noisy(x):
    print(end="")
    return x + 1


def branch(x):
    y = noisy(x)
    if y.sum() > 0:
        return y * 2
    return y


FIRST = branch.__code__.co_firstlineno
X = torch.ones(3)


def segments_of(record):
    calls = (call for outermost in calls_of(record) for call in outermost.walk())
    return [segment for call in calls for segment in call.segments]


def test_a_call_tells_its_segments_stubs_and_callees_in_order():
    def story(call):
        return [(x.name, x.step and x.step.name, [*map(story, x.callees)]) for x in call.segments]

    with recording_calls() as record:
        assert minidynamo.compile(branch)(X).tolist() == [4, 4, 4]
    in_noisy = noisy.__code__.co_firstlineno + 1
    of_noisy = [
        ("noisy", f"step_at_line_{in_noisy}", []),
        (f"resume_noisy_at_line_{in_noisy}", None, []),
    ]
    (call,) = calls_of(record)
    assert story(call) == [
        ("branch", f"step_at_line_{FIRST + 1}", [of_noisy]),
        (f"resume_branch_at_line_{FIRST + 1}", f"step_at_line_{FIRST + 2}", []),
        (f"resume_branch_at_line_{FIRST + 3}", None, []),
    ]
    assert all(each.is_compiled and not each.is_hit for each in segments_of(record))


def test_earlier_entries_are_told_once_and_in_full():
    compiled = minidynamo.compile(branch, backend="numpy")
    compiled(X)
    before = minidynamo.stats()
    with recording_calls() as record:
        compiled(X)
    with recording_calls(record):
        compiled(X)
    frames = {frame.serial: frame for frame in of_kind(record, FrameCompiled)}
    assert len(frames) == len(of_kind(record, FrameCompiled)) == 5
    assert all(frame.is_earlier and frame.rewritten_bytecode for frame in frames.values())
    assert sorted(x.entry.serial for x in segments_of(record) if x.is_hit) == sorted([*frames] * 2)
    assert [len([*call.walk()]) for call in calls_of(record)] == [2, 2]
    assert len(of_kind(record, GraphBreak)) == before.graph_breaks
    assert len(of_kind(record, KernelGenerated)) == before.kernels > 0
    assert minidynamo.stats() == before

    *_, test, last = frames.values()
    assert [(way, to.location.line) for way, to in test.stub.exits] == [
        ("next", FIRST + 3),
        ("jump", FIRST + 4),
    ]
    assert "type(y) is Tensor" in map(str, last.guards)
    assert last.start.live == ("y",) and last.stub is None
    assert last.start.source.splitlines()[3:6] == [
        f"        # ==> {last.name} starts here, at the instruction LOAD_FAST",
        "        #     live locals: y",
        "        return y * 2",
    ]
    assert "BINARY_OP" in [line.name for line in last.start.bytecode]


def test_each_entry_that_is_tried_tells_its_failures():
    compiled = minidynamo.compile(lambda x, mode: x + len(mode))
    compiled(X, "a"), compiled(X, "bb")
    with recording_calls() as record:
        compiled(X, "bb"), compiled(X.double(), "a")
    hit, miss = (
        [(each.entry, [*map(str, each.failures)]) for each in segment.tried]
        for segment in segments_of(record)
    )
    assert hit == [(0, ["mode was 'a', is now 'bb'"]), (1, [])]
    dtype = "x.dtype was torch.float32, is now torch.float64"
    assert miss == [(0, [dtype]), (1, ["mode was 'bb', is now 'a'", dtype])]


def test_what_runs_uncompiled_says_so():
    compiled = minidynamo.compile(lambda x, index, tag: x[index] + len(tag))
    with recording_calls() as record, minidynamo.config.patch(recompile_limit=1):
        with pytest.raises(IndexError):
            compiled(X, torch.tensor([7]), "")
        with pytest.warns(minidynamo.RecompileLimitWarning):
            compiled(X, torch.tensor([0]), "other")
    assert [each.is_abandoned for each in segments_of(record)] == [True, False]
    assert [each.raised for each in calls_of(record)] == ["IndexError", None]
    last = segments_of(record)[-1]
    assert not last.is_compiled and "recompile_limit" in last.reason


def test_namesakes_get_names_of_their_own():
    def names():
        minidynamo.reset()
        with recording_calls() as record:
            for function in functions:
                minidynamo.compile(function)(X)
        return [each.name for each in segments_of(record)]

    functions = [eval("lambda x: print(end='') or x + 1") for _ in range(2)]
    first = names()
    assert len(set(first)) == len(first) == 4 and names() == first


def test_only_the_watching_thread_and_block_are_recorded():
    compiled = minidynamo.compile(lambda x: x + 1)
    compiled(X)
    with recording_calls() as outer:
        thread = threading.Thread(target=compiled, args=(X,))
        thread.start(), thread.join()
        compiled(X)
        with recording_calls() as inner:
            compiled(X)
    with events.recording() as plain:
        compiled(X)
    assert [len(segments_of(each)) for each in (outer, inner, plain)] == [2, 1, 0]


def test_a_record_keeps_nothing_of_the_users_alive():
    model, x = torch.nn.Linear(3, 3), torch.ones(3)
    with recording_calls() as record:
        minidynamo.compile(model)(x), minidynamo.compile(model)(x[None])
        references = [weakref.ref(each) for each in (model, model.weight, x)]
        del model, x
        gc.collect()
        assert [each() for each in references] == [None] * 3
    assert segments_of(record)[1].tried[0].failures


def test_watching_does_not_delay_the_death_of_an_argument():
    compiled = minidynamo.compile(lambda x: x + 1)
    compiled(X), compiled(X.double())
    gc.disable()
    try:
        with recording_calls() as record:
            reference = weakref.ref(x := X.double())
            compiled(x)
            del x
            assert reference() is None
    finally:
        gc.enable()
    assert segments_of(record)[0].tried[0].failures


def test_guards_say_what_they_ask_and_of_what():
    with events.recording() as record:
        minidynamo.compile(lambda x, y, items: x + y + OFFSET + len(items))(X, X + 1, [])
    (frame,) = of_kind(record, FrameCompiled)
    found = {(each.path[-1], each.kind, each.origin, each.expected) for each in frame.guards}
    assert found >= {
        ("x", GuardKind.TYPE, GuardOrigin.INPUT, "Tensor"),
        ("x", GuardKind.TENSOR, GuardOrigin.INPUT, "float32[3], strides (1,), cpu"),
        ("x", GuardKind.ALIASING, GuardOrigin.INPUT, "distinct from y"),
        ("items", GuardKind.LENGTH, GuardOrigin.INPUT, "0"),
        ("G['OFFSET']", GuardKind.VALUE, GuardOrigin.NAMESPACE, "1"),
        ("G['len']", GuardKind.PRESENCE, GuardOrigin.NAMESPACE, "absent"),
        ("torch_autograd_forward_ad._current_level", GuardKind.VALUE, GuardOrigin.STATE, "-1"),
        ("is_grad_enabled()", GuardKind.VALUE, GuardOrigin.STATE, "True"),
    }


def test_a_resume_point_shows_its_source_from_a_cell_with_magics(monkeypatch):
    source = "def cut(x):\n    minidynamo.graph_break()\n    return x + 1\n"
    lines = f"{source}%time cut(x)\n".splitlines(keepends=True)
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, lines, "<cell>"))
    namespace = {"minidynamo": minidynamo}
    exec(compile(source, "<cell>", "exec"), namespace)
    with recording_calls() as record:
        assert minidynamo.compile(namespace["cut"], backend="eager")(X).equal(X + 1)
    shown = of_kind(record, FrameCompiled)[-1].start.source
    assert shown.startswith("def cut(x):") and shown.endswith("return x + 1\n")
