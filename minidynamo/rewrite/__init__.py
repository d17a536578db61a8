"""From a finished trace to the code that runs in place of the frame.

`frame` writes the rewritten frame, with `rebuild` for the values and side effects that outlive
the trace, and `recovery` for a graph that raises. `sites` has the resume points and their caches,
and `records` describes them for the views.
Dynamo: `codegen.py`, `side_effects.py` and `resume_execution.py`.
"""
