"""Sources say where a value came from, and guards say what was assumed about it.

Both are data, with two renderings: a Python expression for people, and instructions for the
machine in runtime/guards.c. Read `sources`, then `checks`, then `program`. `names` writes
values as source for all of them.
"""
