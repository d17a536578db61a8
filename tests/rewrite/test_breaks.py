"""Graph breaks: where they happen, what they report, and what survives them."""

import contextlib
import inspect
import sys
import tempfile
import warnings
import weakref

import pytest
import torch
from harness import Graphs, assert_same, check, collect, name_of, observe, of_kind

import minidynamo
from minidynamo import graph_break
from minidynamo.events.tracing import GraphBreak


def toy(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


def test_a_branch_on_data_gives_three_graphs_and_no_more():
    graphs = Graphs()
    compiled = minidynamo.compile(toy, backend=graphs)
    for sign, count in ((1, 2), (-1, 3), (1, 3), (-1, 3)):
        a, b = torch.randn(10), sign * torch.rand(10)
        assert_same(compiled(a, b), toy(a, b))
        assert len(graphs) == count
    assert minidynamo.stats().graph_breaks == 1


PROGRAMS = []
program = collect(PROGRAMS)


@program
def in_for(x):
    for index, row in enumerate(x):
        x = x + row * index
        print(index)
    return x


@program
def in_while(x):
    while x.sum() < 100:
        x = x * 2 + 1
    return x - 1


@program
def in_try_except_and_finally(x):
    try:
        x = x + 1
        raise KeyError(x.sum().item())
    except KeyError as error:
        x = x * 2
        print(error, sys.exception() is error)
        x = x * 3
    finally:
        x = x - 1
        graph_break()
        x = x - 2
    return x


@contextlib.contextmanager
def announced():
    print("before")
    yield 2
    print("after")


@program
def in_with(x):
    with torch.no_grad(), announced() as two, torch.autocast("cpu"):
        x = x * two
        graph_break()
        x = x @ x
    return x + 1


def noisy(x):
    x = x.sin()
    print("noisy")
    return x.cos()


@program
def in_a_callee(x):
    return noisy(x + 1) * torch.stack([noisy(x), x]).sum()


@program
def with_a_shape_that_depends_on_data(x):
    return (x + 1)[x > 1].sum() + x.nonzero().size(0)


@pytest.mark.parametrize("backend", ["eager", "numpy"])
@pytest.mark.parametrize("function", PROGRAMS, ids=name_of)
def test_tracing_resumes(function, backend):
    check(function, torch.arange(9.0).view(3, 3), graphs=None, breaks=None, backend=backend)
    assert minidynamo.stats().graphs >= 2


def test_a_break_says_why_where_and_what_to_do():
    record = check(in_a_callee, torch.ones(2), graphs=None, breaks=1)
    (event,) = of_kind(record, GraphBreak)
    assert "print()" in event.reason and "is_compiling" in event.remedy
    assert [(each.function, each.source[:12]) for each in event.stack] == [
        ("in_a_callee", "return noisy"),
        ("noisy", 'print("noisy'),
    ]


def counted_for(x, depths):
    for i in range(100_000):
        x = x + i % 2
        if i % 25_000 == 0:
            depths.append(len(inspect.stack(0)))
        graph_break()
    return x


def counted_while(x, depths):
    i, total = 0, 0.0
    while i < 100_000:
        x, total, i = x + 1, total + 0.5, i + 1
        if str(i) in ("1", "99999"):
            depths.append(len(inspect.stack(0)))
        graph_break()
    return x + total


@pytest.mark.needs("polyfills", "cheap_breaks")
@pytest.mark.parametrize("function", [counted_for, counted_while], ids=name_of)
def test_a_long_loop_with_a_break_runs_compiled_at_constant_depth(function):
    runs, depths = [0], []

    def backend(graph, example_inputs):
        def run(*inputs):
            runs[0] += 1
            return graph.forward(*inputs)

        return run

    x = torch.zeros(2, dtype=torch.int32)
    result = minidynamo.compile(function, backend=backend)(x, depths)
    assert result.tolist() == [50_000 if function is counted_for else 150_000] * 2
    assert runs[0] >= 100_000 and len(set(depths)) == 1
    assert minidynamo.stats().graphs <= 8 and minidynamo.stats().fallbacks == 0


def test_an_index_that_must_be_constant_breaks_instead_of_recompiling():
    def function(x, layers):
        for i in range(len(layers)):
            x = layers[i](x) + 1
            graph_break()
        return x

    layers = [torch.sin, torch.cos] * 20
    check(function, torch.ones(2), layers, graphs=None, breaks=None)
    assert minidynamo.stats().graphs <= 8


@pytest.mark.needs("cheap_breaks")
def test_a_loop_that_is_too_long_to_unroll_is_compiled_one_turn_at_a_time():
    def function(x):
        for _ in range(500):
            x = x * 0.5 + 1
        return x

    with minidynamo.config.patch(max_loop_turns=20):
        record = check(function, torch.ones(2), graphs=1, breaks=1)
    assert "max_loop_turns" in of_kind(record, GraphBreak)[0].reason


def test_a_long_loop_without_tensors_runs_uncompiled():
    def function(x):
        total = 0
        for i in range(300_000):
            total += i
        return x + total

    check(function, torch.ones(2), graphs=0)
    assert minidynamo.stats().frames == 0


def test_a_local_that_is_never_read_again_still_keeps_its_object_alive():
    def function(x):
        folder = tempfile.TemporaryDirectory()
        name = folder.name
        graph_break()
        with open(f"{name}/file", "w"):
            return x + 1

    check(function, torch.ones(2), breaks=None)


def test_del_frees_an_object_where_eager_does():
    class Noisy:
        def __del__(self):
            log.append("freed")

    def function(x):
        made = Noisy()
        log.append("before")
        del made
        log.append("after")
        return x + 1

    log = []
    minidynamo.compile(function)(torch.ones(1))
    assert log == ["before", "freed", "after"]


def test_the_callers_exception_is_still_handled_after_a_break():
    def function(x):
        try:
            raise KeyError
        except KeyError:
            graph_break()
        return x + 1, sys.exception()

    try:
        raise ValueError
    except ValueError as outer:
        assert minidynamo.compile(function)(torch.ones(1))[1] is outer
        assert minidynamo.compile(function)(torch.ones(1))[1] is outer is sys.exception()


def rows(log):
    try:
        with torch.no_grad():
            yield from range(3)
    finally:
        log.append("closed")


def left_by_break(x, log):
    for _ in enumerate(zip(rows(log), "abc")):
        if x.sum() > 0:
            break
    log.append("after")
    return x * 2


def left_by_exception(x, log):
    try:
        for _ in rows(log):
            {}["key"]
    except KeyError:
        log.append("handler")
    return x * 2


class Temporary:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("freed")


def dropped_temporaries(x, log):
    Temporary(log).log.append("first")
    held = [Temporary(log)]
    log.append("second")
    held = None
    log.append("third")
    return x * 2


def weakly_held_tensor(x, log):
    y = x + 1
    reference = weakref.ref(y)
    graph_break()
    return reference() is not None


@pytest.mark.parametrize(
    "function",
    [left_by_break, left_by_exception, dropped_temporaries, weakly_held_tensor],
    ids=name_of,
)
def test_objects_die_when_eager_lets_them(function):
    check(function, torch.ones(2, requires_grad=True), [], graphs=None, breaks=None)


def test_compiling_keeps_no_argument_alive():
    x = torch.ones(3)
    reference = weakref.ref(x)
    minidynamo.compile(toy)(x, x + 1)
    del x
    assert reference() is None


def test_a_warning_points_at_the_users_line():
    def function(x):
        warnings.warn("careful")
        return x + 1

    with pytest.warns(UserWarning) as caught:
        minidynamo.compile(function)(torch.ones(1))
    assert (caught[0].filename, caught[0].lineno) == (
        __file__,
        function.__code__.co_firstlineno + 1,
    )


@pytest.mark.parametrize("source", ["sorted(locals())", "eval('y').tolist()", "sorted(vars())"])
def test_code_that_looks_at_its_own_frame_sees_every_local(source):
    namespace = {}
    exec(f"def function(x):\n    y = x + 1\n    print()\n    return {source}", namespace)
    function, x = namespace["function"], torch.ones(1)
    assert_same(observe(minidynamo.compile(function), x), observe(function, x))
