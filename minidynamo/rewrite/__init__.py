"""From a finished trace to the code that runs in place of the frame.

frame.py           the rewritten frame
rebuild.py         the values that outlive the trace
commit.py          its side effects
hand_off.py        its end at a graph break
recovery.py        a graph that raises

Dynamo: `codegen.py`, `side_effects.py` and `resume_execution.py`.
"""
