"""A callee that reads its caller's frame finds there what it finds in eager."""

import functools
import inspect
import sys
import types

import pytest
import torch
from harness import Graphs, assert_same, check, collect, name_of

import minidynamo

PROGRAMS = []


def callers_locals(depth=1):
    found = sys._getframe(depth).f_locals
    return [(name, value) for name, value in found.items() if not callable(value)]


def evaluate(formula):
    print("evaluating")
    return eval(formula, {}, dict(callers_locals(2)))


class Table:
    @torch.no_grad()
    def query(self, formula):
        return self.scope().find(formula)

    def scope(self):
        return Scope(depth=4)


class Scope:
    def __init__(self, depth):
        self.variables = dict(sys._getframe(depth).f_locals)

    def find(self, formula):
        return self.variables[formula.lstrip("@")]


TOOLS = types.SimpleNamespace(by_name={"look": functools.partial(callers_locals, 1)})


def arguments_of_caller():
    found = inspect.getargvalues(inspect.currentframe().f_back)
    return found.args, found.varargs, found.keywords, dict(found.locals)


@collect(PROGRAMS)
def all_in_their_order(x, rate=0.5):
    zebra, label, sizes = x * rate, "run", [x.shape[0], x + 1]
    apple = zebra.sin()
    return callers_locals()


@collect(PROGRAMS)
def after_other_breaks(x, formula="a + b"):
    a = x * 2
    print("between")
    b = a.cos() + x.sum().item()
    return evaluate(formula) + 1


@collect(PROGRAMS)
def through_a_decorated_method_of_a_new_object(x, name="hidden"):
    hidden = x + 1
    minidynamo.graph_break()
    return Table().query(name)


@collect(PROGRAMS)
def through_containers(x):
    y = x + 1
    minidynamo.graph_break()
    return TOOLS.by_name["look"]()


@collect(PROGRAMS)
def from_two_frames_down(x):
    def inner():
        return callers_locals(2)

    y = x + 1
    return inner()


@collect(PROGRAMS)
def of_an_object_that_turns_up_late(x):
    most = x.max()
    return globals()["Table"]().query("@most")


@collect(PROGRAMS)
def in_a_loop(x):
    seen = []
    for turn in range(3):
        y = x * turn
        seen.append(evaluate("y") + 1)
    return seen


@collect(PROGRAMS)
def with_every_kind_of_parameter(x, /, gone=1, rate=0.1, *rest, name="run", **options):
    del gone
    y = (lambda: x * rate)()
    return arguments_of_caller()


@pytest.mark.parametrize("program", PROGRAMS, ids=name_of)
def test_a_callee_sees_the_dead_locals(program):
    check(program, torch.ones(2), graphs=None, breaks=None)


def test_a_callback_that_looks_may_follow_ones_that_do_not():
    def function(x, callback):
        y = x + 1
        minidynamo.graph_break()
        return callback()

    x, compiled = torch.ones(2), minidynamo.compile(function, backend="eager")
    compiled(x, lambda: print("one")), compiled(x, lambda: print("another"))
    assert minidynamo.stats().graphs == 1
    assert_same(compiled(x, callers_locals), function(x, callers_locals))


def test_an_ordinary_break_still_drops_them():
    def log(value):
        print("the value is", value.item())

    def function(x):
        a = x.sin()
        b = a.cos()
        total = b.sum()
        log(total)
        return total + 1

    graphs = Graphs()
    minidynamo.compile(function, backend=graphs)(torch.ones(2))
    assert len(graphs[0].graph.output_node().args[0]) == 1
