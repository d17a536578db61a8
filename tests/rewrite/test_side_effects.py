"""Writes are replayed exactly, in one graph, with identity and aliasing kept."""

import collections
import types

import pytest
import torch
from harness import assert_same, check, collect, name_of

import minidynamo

PROGRAMS = []
program = collect(PROGRAMS)
total = 0


class Slots:
    __slots__ = ("first", "second")

    def __eq__(self, other):
        return [getattr(self, name, None) for name in self.__slots__] == [
            getattr(other, name, None) for name in self.__slots__
        ]


class Box:
    pass


def make_state():
    state = Box()
    state.items, state.table, state.group = [1, 2], {"a": 1, "b": 2, 3: 4}, {1, 2}
    state.ordered, state.slots = collections.OrderedDict(a=1, b=2), Slots()
    state.alias, state.slots.first = state.items, 1
    return state


@program
def attributes(x, state):
    state.new, state.temporary = x + 1, 5
    del state.temporary
    state.slots.second = getattr(state.slots, "first", 0) + 1
    state.slots.first = 2
    del state.slots.first
    return hasattr(state, "temporary"), list(vars(state))


@program
def lists(x, state):
    state.items.append(x * 2)
    seen = len(state.alias)
    state.alias[0], state.alias[1] = state.items[1], state.items[0]
    return seen, state.items is state.alias


@program
def dict_order(x, state):
    state.table["a"] = state.table.pop("a")
    state.table["z"], state.table["b"] = x + 1, 7
    state.ordered.move_to_end(next(iter(state.ordered)))
    return list(state.table)


@program
def dict_writes_that_read_nothing(x, state):
    state.table["y"] = x + 1
    state.table.pop("b", None)
    state.table["b"] = 0


@program
def sets(x, state):
    state.group.add(3)
    state.group.discard(1)
    return x + len(state.group)


@program
def new_objects_shared_between_old_ones(x, state):
    shared = Box()
    shared.value = [x + 1]
    state.table["shared"] = state.shared = shared
    shared.value.append(2)
    return shared


@pytest.mark.needs("polyfills")
@pytest.mark.parametrize("function", PROGRAMS, ids=name_of)
def test_replayed_as_eager_does(function):
    check(function, torch.ones(2), make_state(), calls=4)


def test_identity_survives():
    state = make_state()
    result = minidynamo.compile(new_objects_shared_between_old_ones)(torch.ones(2), state)
    assert result is state.shared is state.table["shared"]


@pytest.mark.needs("polyfills")
def test_globals_cells_and_classes():
    class Counter:
        count = 0

    class Child(Counter):
        pass

    calls = 0

    def function(x):
        global total
        nonlocal calls
        total, calls = total + 2, calls + 1
        Counter.count += 3
        return x * total + calls + Child().count

    compiled = minidynamo.compile(function, fullgraph=True)
    start = total
    results = [compiled(torch.ones(())).item() - start for _ in range(20)]
    assert results == [6 * n for n in range(1, 21)]
    assert (total - start, calls, Child.count) == (40, 20, 60)
    assert minidynamo.stats().graphs == 2  # Constants, and then symbols.


def test_two_arguments_become_one_object():
    def function(x, written, read):
        written["k"] += 1
        return x * read["k"]

    compiled = minidynamo.compile(function, fullgraph=True)
    one = {"k": 1}
    assert compiled(torch.ones(()), {"k": 1}, {"k": 1}) == 1
    assert compiled(torch.ones(()), one, one) == 2
    assert compiled(torch.ones(()), {"k": 1}, {"k": 1}) == 1


def test_all_is_read_before_anything_is_written():
    def swap(x, state):
        state.a, state.b = state.b, state.a
        return x + 1

    state = types.SimpleNamespace(a=[1], b=[2])
    minidynamo.compile(swap, fullgraph=True)(torch.ones(1), state)
    assert (state.a, state.b) == ([2], [1])


def test_a_growing_log_does_not_recompile():
    compiled = minidynamo.compile(lambda x, log: log.append(x + 1))
    log = []
    for _ in range(20):
        compiled(torch.ones(1), log)
    assert len(log) == 20 and minidynamo.stats().frames == 1


@pytest.mark.needs("polyfills")
def test_growing_containers_that_are_read_in_part_do_not_recompile():
    def function(x, history, seen):
        history.append(x + history[-1] if history else x)
        seen.add(len(history) > 3)
        return history[-1] + history[0], True in seen

    check(function, torch.ones(1), [], {*range(2, 9)}, calls=20, graphs=1)
    assert minidynamo.stats().frames <= 4


def test_closures_and_cycles_can_be_returned():
    def function(x):
        y, cycle = x + 1, []
        cycle.append((cycle, y))

        def bump(by=1):
            nonlocal y
            y = y + by

        return bump, lambda: y, cycle

    bump, read, cycle = minidynamo.compile(function, fullgraph=True)(torch.ones(1))
    assert cycle[0][0] is cycle and cycle[0][1] is read()
    bump()
    assert_same(read(), torch.tensor([3.0]))


def test_awkward_text_stays_text_in_the_rewritten_frame():
    key = "a\"b'\n\\{é}"

    def function(x, table):
        table[key + "2"] = table[key] + x

    check(function, torch.ones(1), {key: torch.ones(1)})
