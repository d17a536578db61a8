"""Plug-in: passes, check mode, and rules, primitives, handlers and guards of the user's own.

experiment.py   `passes=` and `check=`, as a backend around another. It uses
  passes.py       for graphs, and loop_passes.py for kernels
  forward_passes.py  to run those before autograd
  edits.py        to make a graph whole again after a pass, with snippets.py
  check.py        to find the first stage that is wrong, by comparison.py
patterns.py     `extend.replace_pattern`, with matching.py and rearrangements.py
rules.py, primitives.py, targets.py, opcodes.py, tables.py   the rest of `minidynamo.extend`
user_guards.py  `minidynamo.guard` and `depends_on`
other_tracers.py  `lower`, for a graph that our tracer did not make
"""
