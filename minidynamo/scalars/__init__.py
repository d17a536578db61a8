"""Plug-in: numbers that a graph reads from tensors. Without it, `.item()` is a graph break.

    variable.py  `x.item()`, and Python's arithmetic on it, as nodes of the graph
    symbols.py   the symbol that stands for each such number in ops on tensors
    checks.py    what may fail when the graph runs, and how its segment can then run again
    lowering.py  these nodes in the ATen graph
    branches.py  the branches on data that need no break, such as `assert`, with forecasts.py

Dynamo: `capture_scalar_outputs`, and unbacked symbols.
"""
