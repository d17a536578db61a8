"""Exercises for chapter 11. Check them with `python tutorials/check.py 11`."""

import torch


def broadcast(left, right):
    """The shape of `a + b`, from the shapes of `a` and `b`. Raise ValueError if they do not fit.

    A size is an int or a symbol. Each `==` or `!=` that you ask of a symbol becomes a guard, so ask
    only what you must: no symbol is 1, and a symbol that `is` another is equal to it.
    """
    raise NotImplementedError


def causal_mean(x):
    """Row t of the result is the mean of rows 0 to t. Make one graph serve every length."""
    return torch.stack([x[: t + 1].mean(0) for t in range(x.shape[0])])
