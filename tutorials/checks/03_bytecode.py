"""The checks for the exercises of chapter 3."""

import functools
import random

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

    x = torch.randn(())
    numbers = random.randint(1, 4), random.randint(5, 9), random.randint(-4, 0)
    compare("COPY", answers.copy, between, *((x, n) for n in numbers))


def check_for_iter(answers):
    def nested(x, rows):
        for row in rows:
            for number in row:
                x = x * 2 + number
        return x

    x, (a, b) = torch.randn(()), random.sample(range(1, 10), 2)
    compare("FOR_ITER", answers.for_iter, nested, (x, [[a, 0], [], [b]]), (x, []))


def random_expression(size):
    """Its source, and the most values that it puts on the stack."""
    if size == 0:
        return random.choice(["a", "b", "a.real"]), 1
    split = random.randrange(size)
    left, left_depth = random_expression(split)
    right, right_depth = random_expression(size - 1 - split)
    return random.choice(
        [
            (f"({left} {random.choice('+-*')} {right})", max(left_depth, 1 + right_depth)),
            (f"({left} if b else {right})", max(left_depth, right_depth)),
            (f"max({left}, {right})", max(2 + left_depth, 3 + right_depth)),
        ]
    )


def random_function():
    """Its source, and its greatest depth. Each loop keeps its iterator on the stack."""
    (inside, inside_depth), (after, after_depth) = (random_expression(size) for size in (2, 5))
    loops = random.randint(0, 2)
    lines = ["    " * level + "for b in a:" for level in range(loops)]
    lines += ["    " * loops + f"a = {inside}", f"return {after}"]
    return "\n    ".join(["def function(a, b):", *lines]), max(loops + inside_depth, after_depth)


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
    for source, depth in (random_function() for _ in range(20)):
        exec(source, names := {})
        function = names["function"]
        function.__code__ = function.__code__.replace(co_stacksize=99)
        expect(answers.greatest_depth(function), depth, f"{source}\nIts depth")
