"""Plug-in: an optimizer's step and the clipping of gradients, as one graph.

An optimizer is ordinary Python, and is inlined like any other. Little stands in the way:

    steps.py    what surrounds the update, and the learning rate, which is a symbol at once
    foreach.py  the ops on lists of tensors
    order.py    the order of the ATen ops, in which each parameter gets one kernel, in place

`scalars/` has the rest: `step.item()`, and that no parameter is copied in case the graph fails.
"""
