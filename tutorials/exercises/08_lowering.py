"""The exercise for chapter 8a. Check it with `python tutorials/check.py 8`."""

import torch

aten = torch.ops.aten


def functionalise(graph):
    """A new `torch.fx.Graph` that computes what `graph` does, and writes to no tensor.

    `graph` returns one tensor. The new graph takes the same inputs, and returns a list: that
    tensor, and then what each input holds at the end. Start from the chapter's `functionalise`.

    The writes are `aten.add_.Tensor` and `aten.mul_.Tensor`. These are the views, which may be of
    other views. Every other operator makes a new tensor, and no node has keywords.

        aten.select.int(base, dim, index)
        aten.slice.Tensor(base, dim, start, end, step)
        aten.transpose.int(base, dim, other_dim)

    `aten.slice_scatter.default(base, value, dim, start, end, step)` is `base` with a slice
    replaced. A transpose needs no scatter. Why not?
    """
    raise NotImplementedError
