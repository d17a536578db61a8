"""What the plug-ins `c`, `triton` and `tiles` share. It can be deleted once they all are.

passes.py      orders the passes over a row
splitting.py   shares a very long reduction among workers
verdicts.py    groups the ops that a cost model has to judge together
floats.h       16-bit floats, `exp` and `tanh`, in C
"""
