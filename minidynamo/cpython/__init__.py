"""The only Python code that knows which CPython is running.

`decode` turns a code object into one neutral instruction set, which is all the tracer sees.
`encode` turns those instructions back into the real bytecode of resume functions and steps.
Dynamo: `bytecode_transformation.py`, `bytecode_analysis.py` and `resume_execution.py`.
"""
