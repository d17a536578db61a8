"""Solutions for chapter 11. Try the exercises first."""

import torch


def broadcast(left, right):
    def combine(a, b):
        if a is b or (type(b) is int and b == 1):
            return a
        if type(a) is int and a == 1:
            return b
        if a != b:
            raise ValueError(f"sizes {a} and {b} do not fit")
        return a

    rank = max(len(left), len(right))
    return tuple(map(combine, *((1,) * (rank - len(each)) + tuple(each) for each in (left, right))))


def causal_mean(x):
    return x.cumsum(0) / torch.arange(1, x.shape[0] + 1)[:, None]
