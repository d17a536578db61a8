"""Saves what a generated wrapper spends on other things than arithmetic.

    memory.py          lets results overwrite what is no longer needed
    aten_calls.py      the ops that take `out=`, and their quickest bindings
    quick_wrapper.py   prints a wrapper that uses both

Without this plug-in each result has fresh memory, and each op is called through `torch.ops`.
"""
