"""The checks for the exercises of chapter 2."""

import textwrap

from course import expect


def add(a, b):
    return a + b


def total(a, b, c):
    textwrap.dedent("A frame of the standard library, of which the hook does not tell.")
    return add(add(a, b), c)


def check_frames_of(answers):
    expect(answers.frames_of(total, 2, 3, 4), ["total", "add", "add"], "the list for total()")


def check_replacing(answers):
    multiplying = answers.replacing(total, add, lambda a, b: a * b)
    subtracting = answers.replacing(total, add, lambda a, b: a - b)
    expect(multiplying(2, 3, 4), 24, "total(2, 3, 4) with a product in place of add")
    expect(subtracting(2, 3, 4), -5, "total(2, 3, 4) with a second replacement, a difference,")
    expect(total(2, 3, 4), 9, "the plain total(2, 3, 4), afterwards,")
    whole = answers.replacing(total, total, lambda a, b, c: (c, b, a))
    expect(whole(2, 3, 4), (4, 3, 2), "the replacement of a function of three arguments")
