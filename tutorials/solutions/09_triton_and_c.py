"""Solutions for chapter 9. Try the exercises first."""

import numpy as np


def offset_of(shape, strides):
    terms, inner = [], 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        terms.append(f"i / {inner} % {size} * {stride}")
        inner *= size
    return " + ".join(terms)


def softmax_program(tl, source, target, width, BLOCK):
    columns = tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0) * width + columns, columns < width
    row = tl.load(source + offsets, mask, -np.inf)  # Never the largest, and its exp is 0.
    weights = tl.exp(row - tl.max(row))
    tl.store(target + offsets, weights / tl.sum(weights), mask)


def logsumexp(blocks):
    largest, total = -np.inf, 0.0  # So far, total is sum(exp(row - largest)).
    for block in blocks:
        new = max(largest, block.max())
        total = total * np.exp(largest - new) + np.exp(block - new).sum()
        largest = new
    return largest + np.log(total)
