"""What every random program can use. It is run afresh for each side of each comparison."""

# ruff: noqa: F401

import collections
import contextlib
import copy
import functools
import itertools
import math
import operator
import sys

import torch
from fuzz.fixed import Countdown, Layer, Pair, Point, Problem, Proxy, Scope, Slots

from minidynamo import graph_break

DYNAMIC = None
G = 1
FLAG = True
LOG = [2]
TABLE = {"j": 3}
KEPT = []
ORDERED = collections.OrderedDict(k=1, j=2)
COUNTS = collections.defaultdict(int)
QUEUE = collections.deque([1, 2], maxlen=3)
LAYER, SLOTS = Layer(), Slots()


class Box:
    shared = 2

    def __init__(self, weight, items):
        self.weight, self.items, self.count, self.table = weight, items, 0, {}

    def __call__(self, x):
        return x * self.weight

    def __add__(self, other):
        return other + self.count

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, value):
        self.items[index] = value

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


PROXY = Proxy(Box(None, []))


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


def echo(log, value):
    """A generator that has been started, and takes what is sent or thrown."""

    def run(value):
        for _ in range(3):
            try:
                value = (yield value) is None
            except ValueError:
                log.append(6)

    generator = run(value)
    next(generator)
    return generator


def remember(value, earlier=[]):
    earlier.append(value)
    return len(earlier)


def logging(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        LOG.append(len(args))
        return function(*args, **kwargs)

    return wrapper


@logging
def logged(value):
    return value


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
