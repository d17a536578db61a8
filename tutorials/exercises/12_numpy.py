"""Exercises for chapter 12. Check them with `python tutorials/check.py 12`."""

import numpy as np


def probe(function, shape, dtype):
    """What `function` gives for an array of that shape and dtype, found by asking NumPy.

    Return the result's shape, its dtype, and "scalar", "view" or "new". Give no warning.
    """
    raise NotImplementedError


def may_write_in_place(target, sources):
    """Whether `target[...] = f(*sources)` may be one loop, in any order, with no temporary.

    All have one shape, and `f` works element by element. Decide from where they lie in memory:
    see `np.shares_memory`, `array.strides` and `array.ctypes.data`.
    """
    raise NotImplementedError


def nearest_distances(points, centres):
    """For each point, the distance to the nearest centre. Make this one graph."""
    distances = []
    for point in points:
        nearest = np.inf
        for centre in centres:
            distance = np.sqrt(((point - centre) ** 2).sum())
            if distance < nearest:
                nearest = distance
        distances.append(nearest)
    return np.array(distances)
