"""What every random program can use. It is run afresh for each side of each comparison."""

import contextlib
import functools  # noqa: F401
import itertools  # noqa: F401

import torch

from minidynamo import graph_break

G = 1
FLAG = True
LOG = [2]
TABLE = {"j": 3}
KEPT = []


class Problem(ValueError):
    pass


class Box:
    shared = 2

    def __init__(self, weight, items):
        self.weight, self.items, self.count = weight, items, 0

    def __call__(self, x):
        return x * self.weight

    def __add__(self, other):
        return other + self.count

    @property
    def doubled(self):
        return self.count * 2

    def bump(self):
        self.count += 1
        return self.count


class Child(Box):
    def bump(self):
        self.items.append(self.count)
        return super().bump() + 1


class Scope:
    def __init__(self, log, swallow):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append(8)
        return len(self.log)

    def __exit__(self, kind, error, traceback):
        self.log.append(9 if kind is None else 10)
        return self.swallow


@contextlib.contextmanager
def bumped(box):
    box.count += 1
    try:
        yield
    finally:
        box.count -= 1


def counted(items):
    """A generator whose end can be seen, even when it is dropped half way."""
    try:
        yield from items[:2]
    finally:
        LOG.append(7)


def make_counter():
    ticks = 0

    def tick():
        nonlocal ticks
        ticks += 1
        return ticks

    return tick


tick = make_counter()


def scale(value, by=2):
    return value * by


def noisy(value):
    graph_break()
    return value


def opaque(items):
    print(len(items))
    items.append(5)


def checked(number):
    if number > 1:
        raise Problem(number)
    return number


def depth(number):
    return 0 if number <= 0 else 1 + depth(number - 1)


def arguments():
    x, y = torch.tensor([1.0, -2.0, 3.0]), torch.tensor([0.5, 0.0, -1.0])
    boxes = Box(y + 1, [4]), Box(x - 1, [])
    return x, y, 2, 1, [1, x * 2, 3], [0, 2], {"k": 1}, {1, 2}, *boxes
