"""Where a container or an iterator of CPython's does not do the obvious thing."""

import functools
import itertools

import pytest
import torch
from harness import check, collect, name_of

import minidynamo

TRACED, BROKEN = [], []


@collect(TRACED)
def a_function_ends_the_map_that_calls_it(numbers):
    try:
        return list(map(next, [iter(numbers), iter([]), iter(numbers)]))
    except StopIteration:
        return "raised"


@collect(TRACED)
def a_list_is_empty_while_it_is_sorted(numbers):
    numbers.sort(key=lambda each: -numbers.count(each))


@collect(TRACED)
def operators_on_keys_have_an_order(numbers):
    keys, few = dict.fromkeys([8, 0, 16, 32, 40]).keys(), {40: 0, 24: 0, 8: 0}
    made = [keys - {40}, [64, 8, 56, 48] - keys, keys | [64, 56], keys & few.keys(), keys & {8, 0}]
    return [list(each) for each in made]


@collect(TRACED)
def keys_take_only_what_they_need(numbers):
    rest = iter(numbers)
    return {5: 0}.keys().isdisjoint(rest), list(rest)


@collect(BROKEN)
def sets_take_only_what_they_need(numbers):
    rest = iter(numbers * 3)
    return {5}.isdisjoint(rest), {0}.issuperset(rest), {2}.intersection(rest), list(rest)


@collect(BROKEN)
def an_intersection_chooses_between_equal_members(numbers):
    return [repr(each) for each in {1.0, 2.0, 3.0} & {1, 2}]


@collect(BROKEN)
def a_set_changes_during_iteration_and_keeps_its_size(numbers):
    group = {1, 2, 3}
    for member in group:
        numbers.append(member)
        if member == 1:
            group.remove(2)
            group.add(5)


@collect(BROKEN)
def a_branch_of_tee_is_split_again(numbers):
    branch, _ = itertools.tee(numbers)
    _, second = itertools.tee(branch)
    return list(branch), list(second)


@collect(BROKEN)
def a_sort_fails_half_way(numbers):
    numbers += [9, 1, None]
    try:
        numbers.sort()
    except TypeError:
        return "raised"


@collect(TRACED)
def only_an_ordered_dict_pops_its_first_item(numbers):
    try:
        return {1: 2, 3: 4}.popitem(False)
    except TypeError:
        return "raised"


class NoFloat:
    def __float__(self):
        return 1


@collect(TRACED)
def a_conversion_gives_the_wrong_type(numbers):
    try:
        return float(NoFloat())
    except TypeError:
        return "raised"


@collect(TRACED)
def a_number_is_not_iterable(numbers):
    messages = []
    for function in (max, zip, sorted, enumerate):
        try:
            function(numbers[0])
        except TypeError as error:
            messages.append(str(error))
    return messages


@collect(TRACED)
def none_is_compared_from_its_own_side(numbers):
    try:
        return max(numbers[0], None)
    except TypeError as error:
        return str(error)


class Group(set):
    pass


@collect(TRACED)
def keys_meet_other_kinds_of_set(numbers):
    keys = {1: 0, 2: 0}.keys()
    return keys & {1.0}, keys - Group([1]), keys & Group([2]), len(keys | {3: 4}.items())


class Clearing:
    def __init__(self):
        self.owner = [self, 5]

    def __eq__(self, other):
        self.owner.clear()
        return True


@collect(BROKEN)
def a_list_changes_while_it_is_compared(numbers):
    return Clearing().owner < [1, 1]


@collect(TRACED)
def a_set_counts_its_operands_before_it_reads_them(numbers):
    try:
        return set(numbers).copy(1)
    except TypeError as error:
        return str(error)


@pytest.mark.parametrize("program", TRACED + BROKEN, ids=name_of)
def test_the_same_as_eager(program):
    breaks = 0 if program in TRACED else None
    arguments = torch.ones(2), [5, 0, 5, 2]
    check(lambda x, numbers: (x + 1, program(numbers)), *arguments, breaks=breaks, calls=1)


NOT_LOOKED_AT = {
    "keys of another count": lambda name, table: table == {},
    "keys of the other side": lambda name, table: {"b": 1, "a": 1}.__eq__(table),
    "keys that are not asked for": lambda name, table: table.keys() & {"a"},
    "repeated": lambda name, table: list(itertools.repeat(name, 2)),
    "a filler": lambda name, table: list(itertools.zip_longest([1], [], fillvalue=name)),
    "a default": lambda name, table: max([], default=name),
    "a first total": lambda name, table: functools.reduce(lambda a, b: a, [1], name),
}


@pytest.mark.parametrize("program", NOT_LOOKED_AT.values(), ids=NOT_LOOKED_AT)
def test_what_is_not_looked_at_is_not_guarded(program):
    compiled = minidynamo.compile(lambda x, *rest: (x + 1, program(*rest)), fullgraph=True)
    with minidynamo.watch() as story:
        for name in "xyz":
            arguments = name, {"a": 1, name: 2}
            assert compiled(torch.ones(2), *arguments)[1] == program(*arguments)
    assert story.graph_count == 1


def test_a_set_of_constants_is_rebuilt_without_its_past():
    def grow(x, outside):
        made = set()
        for number in range(100):
            made = made | (made & {number}) | {number}
        outside.add(5)
        return x + 1, made, outside | {1}

    check(grow, torch.ones(2), {8}, calls=1)
    story = minidynamo.explain(grow)(torch.ones(2), {8})
    assert len(story.text("rewritten").splitlines()) < 30
