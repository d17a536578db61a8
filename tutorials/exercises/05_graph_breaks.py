"""Exercises for chapter 5. Check them with `python tutorials/check.py 5`."""

import torch

from minidynamo.cpython.decode import decode


def clip_and_scale(x, limit):
    """Make this one graph, with the same results. `x` is a vector and `limit` a Python float."""
    norm = x.norm().item()
    if x.abs().max() > limit:
        x = x * (limit / norm)
    return x + x[x > 0].sum()


def live_variables(function, line):
    """The set of variables that are live just before a line. The `def` is line 0.

    A variable is live if some path from there has a LOAD_FAST of it before any STORE_FAST.
    `decode(function.__code__).instructions` have a `name`, an `argument` and a `line`, which counts
    from the top of the file. JUMP, POP_JUMP_IF and FOR_ITER have an `argument.target`.
    """
    raise NotImplementedError


def trampoline(part, *values):
    """Call `part(*values)`, and carry on until there is a result.

    As a rewritten frame does, a part may return a list that ends in the next part and begins with
    the values for it. Anything that is not a list is the result.
    """
    raise NotImplementedError
