"""From a finished trace to the code that runs in place of the frame.

`frame` writes the rewritten frame, with `rebuild` for the values that outlive the trace, `commit`
for its side effects, and `recovery` for a graph that raises. `sites` has the resume points,
and `records` describes them for the views.
Dynamo: `codegen.py`, `side_effects.py` and `resume_execution.py`.
"""
