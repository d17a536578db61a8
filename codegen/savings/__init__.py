"""Saves what a compiled graph spends on other things than arithmetic: memory, and dispatch.

    lifetimes.py       gives a lazy value memory early, if waiting would keep its operands alive
    memory.py          lets results overwrite what is no longer needed
    aten_calls.py      the ops that take `out=`, and their quickest bindings
    products.py        quicker routines for a matrix product with few rows, and a 1 x 1 convolution
    quick_wrapper.py   prints a wrapper that uses those three

Without this plug-in each result has fresh memory, and each op is called through `torch.ops`.
"""
