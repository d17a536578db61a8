"""Decompositions that take more than a primitive or two. Without them, ATen runs these ops.

pointwise.py    the fused steps of optimizers, masks, logic, infinities and signs
division.py     divisions that round, remainders and shifts
statistics.py   variances, norms, `logsumexp`, `any` and `all`
positions.py    ranges, triangles, padding and assignment to slices
rules.py        registers them
"""
