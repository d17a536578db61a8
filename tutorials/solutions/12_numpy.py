"""Solutions for chapter 12. Try the exercises first."""

import numpy as np


def probe(function, shape, dtype):
    example = np.zeros(shape, dtype)
    with np.errstate(all="ignore"):
        result = function(example)
    if isinstance(result, np.generic):
        return (), result.dtype, "scalar"
    return result.shape, result.dtype, "view" if np.shares_memory(result, example) else "new"


def may_write_in_place(target, sources):
    def layout(array):
        return array.ctypes.data, array.strides

    # Each turn may overwrite what it has read itself, but nothing that another turn reads.
    return all(layout(x) == layout(target) or not np.shares_memory(x, target) for x in sources)


def nearest_distances(points, centres):
    return np.sqrt(((points[:, None] - centres) ** 2).sum(axis=2).min(axis=1))
