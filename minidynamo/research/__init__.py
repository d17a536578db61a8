"""Plug-in: passes, check mode, and rules, primitives, handlers and guards of the user's own.

experiment.py   `passes=` and `check=`, as a backend around another. It uses
  passes.py       for graphs, and loop_passes.py for kernels
  edits.py        to make a graph whole again after a pass
  check.py        to find the first stage that is wrong, by comparison.py
rules.py, primitives.py, targets.py, opcodes.py, tables.py   what `minidynamo.extend` offers
user_guards.py  `minidynamo.guard` and `depends_on`
other_tracers.py  `lower`, for a graph that our tracer did not make
"""
