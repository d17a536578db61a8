"""A loop over single numbers with a break in it runs natively, and the rest is still compiled."""

import random

import numpy as np
import pytest
import torch
from harness import assert_same, check, collect, name_of, observe, of_kind

import minidynamo
from minidynamo.events.tracing import GraphCaptured

LOOPS = []
loop = collect(LOOPS)


def segments_run(function, *args):
    """The compiled ones, by a call that finds all that it needs compiled."""
    from minidynamo.views.calls import calls_of
    from minidynamo.views.watching import recording_calls

    compiled = minidynamo.compile(function, backend="eager")
    for _ in range(3):
        with recording_calls() as record:
            got = observe(compiled, *args)
        assert_same(got, observe(function, *args))
    calls = (call for outermost in calls_of(record) for call in outermost.walk())
    return sum(each.entry is not None for call in calls for each in call.segments)


@loop
def bits_of_bytes(data):
    state = 0
    for byte in data:
        for _ in range(8):
            state = (state << 1 ^ 7) & 255 if (state >> 7 ^ int(byte)) & 1 else state << 1 & 255
            byte >>= 1
    return state


@loop
def by_index(data):
    best = where = 0
    for index in range(len(data)):
        if data[index] > best:
            best, where = data[index], index
    return best, where, index


@loop
def with_while(data):
    at = 0
    while at < len(data) and data[at] != 255:
        at += 1
    return at


@loop
def two_pointers_that_write(data):
    data, low, high = data.copy(), 0, len(data) - 1
    while True:
        if low >= high:
            break
        if data[low] > data[high]:
            data[low], data[high] = data[high], data[low]
        low, high = low + 1, high - 1
    return data


@loop
def with_many_ways_out(data):
    for count, value in enumerate(data):
        if value == 254:
            return "found"
        if value % 2:
            continue
        if count > len(data) - 5:
            break
    else:
        return "none"
    return count


@loop
def raising_into_a_handler_outside(data):
    at = total = 0
    try:
        with torch.no_grad():
            while True:
                total += int(data[at])
                at += 1
    except IndexError:
        return total, torch.is_grad_enabled()


@loop
def handling_errors_itself(data):
    total = 0
    for value in data:
        try:
            total += 12 // (int(value) % 3)
        except ZeroDivisionError:
            total -= 1
    return total


@loop
def binding_a_local_late(data):
    for value in data:
        if value > 240:
            found = value
    return found


@loop
def in_a_comprehension(data):
    return [int(value) for value in data if value > 9]


@loop
def over_a_list(data):
    total = 0.0
    for value in data.tolist():
        total += value * random.random()
    return total


@loop
def with_a_closure(data):
    total = 0

    def add(value):
        nonlocal total
        total += value

    for value in data:
        total += 1 if value > 100 else 0
    add(1)
    return total


@loop
def over_rows(data):
    grid, count = data.reshape(2, -1), 0
    for row in grid:
        for index in range(len(row)):
            if grid[0][index] > row[index]:
                count += 1
    return count


@loop
def over_points(data):
    count = 0
    for point in data.reshape(-1, 2):
        if (point / 2).sum() > 100:
            count += 1
    return count


@loop
def over_a_tensor(data):
    count = 0
    for value in torch.from_numpy(data):
        if value > 100:
            count += 1
    return count


@pytest.mark.parametrize("function", LOOPS, ids=name_of)
@pytest.mark.needs("views", "arrays")
def test_the_number_of_segments_does_not_grow_with_the_turns(function):
    data = np.random.default_rng(0).integers(250, size=200, dtype=np.uint8)
    assert segments_run(function, data) < 25


def is_odd(data, index):
    if data[index] & 1:
        return 1
    return 0


@pytest.mark.needs("views", "arrays")
def test_a_helper_that_only_branches_on_an_element_is_left_alone():
    def count(data):
        total = 0
        for index in range(len(data)):
            total += is_odd(data, index)
        return total

    assert segments_run(count, np.arange(200)) < 25


@pytest.mark.needs("views")
def test_the_work_around_the_loop_is_compiled():
    def program(x, data):
        for _ in range(2):
            count = 0
            for value in data:
                if value > 3:
                    count += 1
            x = x.sin() * count
        return x.cos()

    data = np.arange(100)
    record = check(program, torch.ones(3), data, graphs=None, breaks=None)
    code = "".join(each.graph_module.code for each in of_kind(record, GraphCaptured))
    assert "sin" in code and "cos" in code
    assert segments_run(program, torch.ones(3), data) < 25


def test_a_loop_whose_work_comes_in_a_later_turn_is_compiled():
    def program(x):
        for turn in range(4):
            print(turn)
            if turn < 2:
                continue
            x = x.sin()
        return x

    record = check(program, torch.ones(3), graphs=None, breaks=None)
    assert any("sin" in each.graph_module.code for each in of_kind(record, GraphCaptured))
