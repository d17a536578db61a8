"""Exercises for chapter 1. Check them with `python tutorials/check.py 1`."""

import torch


def shift(x, offset):
    """Rewrite this so that it compiles to one graph, and gives the same results.

    Hint: `torch.where`.
    """
    y = x + offset
    if x.sum() > 0:
        return y * 2
    return y * -1


def tiled_mean(function, x, size):
    """`function(x).mean()` for a vector, without giving `function` more than `size` elements.

    `function` works element by element. Mind the last tile, which may be shorter.
    """
    raise NotImplementedError
