"""Exercises for chapter 8. Check them with `python tutorials/check.py 8`."""

from minidynamo.codegen.ops import FOLDS


def concatenate(top, bottom):
    """`np.concatenate([top, bottom])`, lazily. Return its shape and its function `at(i, j)`.

    `top` and `bottom` are the chapter's `Lazy`, with `.shape` and `.at(i, j)`. Indices and results
    of `at` are Python code, as strings. The code must never read out of bounds, and must keep its
    meaning when it is pasted into a larger expression.
    """
    raise NotImplementedError


def may_merge(first, second):
    """Whether two loops can be one, whose turns may run in any order, with the same results.

    A loop is `for i in range(loop.size): write(i) = f(reads(i))`. `loop.write(i)` is an element,
    such as ("y", 3), and `loop.reads(i)` is a list of them. Each loop alone may run in any order.
    """
    raise NotImplementedError


def one_reduction_each(first, second):
    """A fusion policy for minidynamo itself: fuse all, but never put two reductions in one kernel.

    Return True to fuse the two kernels, or else the reason not to, as a string. `kernel.body` is a
    list of statements, and a statement is a reduction if its `op` is in `FOLDS`.
    """
    raise NotImplementedError
