"""The only Python code that knows which CPython is running.

Read `instructions` first: it is one neutral instruction set, which is all the tracer sees. `decode`
turns a code object into it, by way of `simplify`. At a graph break, `encode` writes the real
bytecode of resume functions and stubs. `generated` runs the source that we write.
Dynamo: `bytecode_transformation.py` and `resume_execution.py`.
"""
