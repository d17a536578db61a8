"""The checks for the exercises of chapter 3."""

import functools

import torch
from course import expect

import minidynamo
from minidynamo import extend


def compare(name, handler, function, *calls):
    asked = []

    @functools.wraps(handler)
    def spy(frame, argument):
        asked.append(argument)
        result = handler(frame, argument)
        assert result is None, "a handler returns nothing: put the value on the stack"

    with extend.temporarily():
        extend.opcode(name)(spy)
        compiled = minidynamo.compile(function, backend="eager", fullgraph=True, dynamic=False)
        for arguments in calls:
            expect(compiled(*arguments), function(*arguments), f"{function.__name__}{arguments}")
    assert asked, f"the tracer never asked your handler for {name}"


def check_copy(answers):
    def between(x, n):
        y = z = x + 1
        return y * z if 0 < n < 5 else y - z

    x = torch.tensor(2.0)
    compare("COPY", answers.copy, between, (x, 3), (x, 7), (x, -1))


def check_for_iter(answers):
    def nested(x, rows):
        for row in rows:
            for number in row:
                x = x * 2 + number
        return x

    x = torch.tensor(2.0)
    compare("FOR_ITER", answers.for_iter, nested, (x, [[1, 0], [], [3]]), (x, []))


def check_greatest_depth(answers):
    def to_the_left(a, b, c, d):
        return a + b + c + d

    def to_the_right(a, b, c, d):
        return a + (b + (c + d))

    def deep_on_one_side(a, b):
        return b * (a if b else a * (a + (b - a.real)))

    def deep_on_the_other(a, b):
        return b * (a * (a + (b - a.real)) if b else a)

    def loops(rows, x):
        for row in rows:
            for item in row:
                x = max(x, item)
        return x * (x + (x * (x + x)))

    depths = {to_the_left: 2, to_the_right: 4, deep_on_one_side: 5, deep_on_the_other: 5, loops: 6}
    for function, depth in depths.items():
        function.__code__ = function.__code__.replace(co_stacksize=99)  # CPython's own answer.
        expect(answers.greatest_depth(function), depth, f"the depth of {function.__name__}")
