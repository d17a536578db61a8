"""The checks for the exercises of chapter 2."""

import random
import textwrap

from course import expect


def add(a, b):
    return a + b


def total(a, b, c):
    textwrap.dedent("A frame of the standard library, of which the hook does not tell.")
    return add(add(a, b), c)


def multiply(a, b):
    return a * b


def fold(operations, value):
    for operation in operations:
        value = operation(value, 2)
    return value


def check_frames_of(answers):
    expect(answers.frames_of(total, 2, 3, 4), ["total", "add", "add"], "the list for total()")
    for _ in range(3):
        operations = random.choices([add, multiply], k=random.randint(3, 6))
        names = [operation.__name__ for operation in operations]
        found = answers.frames_of(fold, operations, 1)
        expect(found, ["fold", *names], f"the list for fold({names})")


def check_replacing(answers):
    a, b, c = numbers = tuple(random.sample(range(3, 100), 3))
    multiplying = answers.replacing(total, add, lambda a, b: a * b)
    subtracting = answers.replacing(total, add, lambda a, b: a - b)
    expect(multiplying(a, b, c), a * b * c, f"total{numbers} with a product in place of add")
    expect(subtracting(a, b, c), a - b - c, f"total{numbers} with a second replacement, a - b,")
    expect(total(a, b, c), a + b + c, f"the plain total{numbers}, afterwards,")
    whole = answers.replacing(total, total, lambda a, b, c: (c, b, a))
    expect(whole(a, b, c), (c, b, a), "the replacement of a function of three arguments")
