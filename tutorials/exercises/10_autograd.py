"""Exercises for chapter 10. Check them with `python tutorials/check.py 10`."""

import networkx
import torch
from torch.utils.checkpoint import checkpoint


class ShiftedRelu(torch.autograd.Function):
    """`2 * relu(x + 1)`. Save at most one byte for each element, and not `x` itself."""

    @staticmethod
    def forward(context, x):
        raise NotImplementedError

    @staticmethod
    def backward(context, gradient):
        raise NotImplementedError


def cheapest_cut(made_from, size, needed):
    """The set of values to save, with the least total `size[name]`, that gives all the `needed`.

    `made_from` is as in the chapter. `networkx.minimum_cut(graph, source, sink)` cuts *edges*, by
    their `capacity`, and an edge without one is never cut. How can a value be made an edge?
    """
    raise NotImplementedError


def deep(x, weights):
    """Add checkpoints, with `use_reentrant=False`, so that 16 layers need at most half the memory.

    The peak is what is saved, plus what the largest checkpoint saves while it is computed again.
    So one checkpoint around everything gains nothing, and nor does one around each layer.
    """
    for weight in weights:
        x = torch.tanh(x @ weight)
    return x
