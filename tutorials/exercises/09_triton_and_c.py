"""Exercises for chapter 9. Check them with `python tutorials/check.py 9`."""

import numpy as np


def offset_of(shape, strides):
    """A C expression in `i`: how far from the tensor's first element is the i-th, in row order?

    For shape (2, 3) and strides (1, 2), which is a transposed matrix, i = 0, 1, 2, 3 must give
    0, 2, 4, 1. Use `+`, `*`, `%`, and `/`, which in C rounds down.
    """
    raise NotImplementedError


def softmax_program(tl, source, target, width, BLOCK):
    """Write the softmax of row `tl.program_id(0)` of `source` to the same row of `target`.

    `source` and `target` point to contiguous matrices, and `BLOCK >= width` is a power of two. As
    in Triton, you have `tl.arange(0, BLOCK)`, `tl.load(source + offsets, mask, other)`, which gives
    `other` where the mask is false, `tl.store(target + offsets, block, mask)`, `tl.exp(block)`,
    `tl.max(block)`, `tl.sum(block)` and `tl.where(condition, a, b)`.
    """
    raise NotImplementedError


def logsumexp(blocks):
    """`log(sum(exp(row)))`, for a row that comes as an iterator of NumPy blocks.

    A block is overwritten by the next, so you have one pass. `exp(1000.0)` overflows.
    """
    raise NotImplementedError
