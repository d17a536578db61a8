"""Exercises for chapter 13. Check them with `python tutorials/check.py 13`."""

import torch

from minidynamo import extend

aten = torch.ops.aten


def cancel_negations(graph_module):
    """An ATen pass: rewrite `(-a) * (-b)` as `a * b`. Someone else may still need `-a`.

    The ops are `aten.mul.Tensor` and `aten.neg.default`. A node has a `target`, and `args` that you
    may assign to. An argument may be a plain number. Nodes that nothing uses are removed for you.
    """
    raise NotImplementedError


def huber_rule(x, limit):
    """The rule for an op that is `x * x / 2` up to `|x| = limit`, and goes on as a straight line.

    `x` is a lazy value and `limit` a float. You have operators, `extend.where(condition, a, b)` and
    `extend.apply("abs", x)`.
    """
    raise NotImplementedError


def counting_backend(counts):
    """Return a backend that appends to `counts` the multiplications in each `mm` and `addmm`.

    `extend.lower(graph_module, example_inputs, compiler)` makes a backend's result from a function
    `compiler(aten_graph_module) -> callable`. There `node.meta["val"]` is a node's fake result.
    """
    raise NotImplementedError
