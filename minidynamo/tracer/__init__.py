"""The symbolic interpreter: it runs bytecode on values that stand for the real ones.

A reading order:

    values, trace       what the interpreter computes with, and the state of one run
    frame, opcodes/     the loop, and one handler for each instruction
    reading, objects    how real values come in, and are guarded as they do
    calls, attributes, operators, iteration, exceptions
                        Python's own protocols, each written once
    tensor_ops, graph   how an operation on tensors becomes a node
    models/, stand_ins/ what is written in C, and so has no bytecode to inline

The protocols call each other as Python's do, so these modules import each other by name.
Tracing never changes a real object. Dynamo: `symbolic_convert.py` and `variables/`.
"""
