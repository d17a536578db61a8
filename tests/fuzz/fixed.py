"""The classes that no random program changes, so that all programs can share them."""

import dataclasses
import typing

import torch


class Problem(ValueError):
    pass


class Pair(typing.NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Point:
    across: object
    down: object = 0

    def moved(self, by):
        return dataclasses.replace(self, across=self.across + by)


class Slots:
    __slots__ = ("first",)

    def __init__(self):
        self.first = 1


class Proxy:
    def __init__(self, target):
        object.__setattr__(self, "target", target)

    def __getattr__(self, name):
        return getattr(self.target, name)

    def __setattr__(self, name, value):
        setattr(self.target, name, value + 1)


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if self.left <= 0:
            raise StopIteration
        self.left -= 1
        return self.left


class Scope:
    def __init__(self, log, swallow):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append(8)
        return len(self.log)

    def __exit__(self, kind, error, traceback):
        self.log.append(9 if kind is None else 10)
        return self.swallow


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        if self.training:
            self.total += x.detach()
        return x - self.total
