"""Solutions for chapter 1. Try the exercises first."""

import torch


def shift(x, offset):
    y = x + offset
    return torch.where(x.sum() > 0, y * 2, y * -1)  # Both sides are computed, and one is chosen.


def tiled_mean(function, x, size):
    # A mean of the tiles' means would give a short tile too much weight.
    return sum(function(tile).sum() for tile in x.split(size)) / len(x)
