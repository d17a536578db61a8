"""Exercises for chapter 3. Check them with `python tutorials/check.py 3`."""

from minidynamo.cpython.decode import decode
from minidynamo.tracer.iteration import next_item

# A handler gets the symbolic frame and the instruction's argument, and returns nothing. The frame
# has `stack`, a list with its top last, and the methods `push(value)`, `pop()` and `jump(target)`.


def copy(frame, depth):
    """Push the value that is `depth` from the top once more. The top itself is at depth 1."""
    raise NotImplementedError


def for_iter(frame, branch):
    """An iterator is on top. Push its next item, and leave the iterator below that.

    If it has no more, pop it and jump to `branch.target`. `next_item(frame.trace, iterator)` gives
    the next item as a symbolic value, or None at the end.
    """
    raise NotImplementedError


def greatest_depth(function):
    """The most values that the stack can hold, on any path through `decode(function.__code__)`.

    Only the instructions that the chapter's `interpret` knows will occur. Each is always reached
    with the same depth, so you need visit it only once. Do not ask `co_stacksize`.
    """
    raise NotImplementedError
