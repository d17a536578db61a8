"""Exercises for chapter 6. Check them with `python tutorials/check.py 6`."""


class PendingDict:
    """Behaves as the dict `real` would, but does not change it until `replay`.

    Ask `real` only about the keys that you must, since each question would be a guard: do not
    copy it or loop over it. After `replay` its keys must be in the order that eager would give.
    """

    def __init__(self, real):
        raise NotImplementedError

    def __contains__(self, key): ...

    def __getitem__(self, key): ...

    def __setitem__(self, key, value): ...

    def __delitem__(self, key): ...

    def replay(self): ...


def bisect_right(items, wanted, *, key):
    """A polyfill for `bisect.bisect_right`, in plain Python that the tracer can inline.

    `items` are sorted by `key(item)`. Return how many have a key that is at most `wanted`. Each
    item that you look at gets guards, so look at few.
    """
    raise NotImplementedError
