"""The symbolic interpreter: it runs bytecode on values that stand for the real ones.

A reading order:

    values, trace       what the interpreter computes with, and the state of one run
    frame, opcodes/     the loop, and one handler for each instruction
    root, breaks        the frame that the hook handed over, and why its graph may end early
    reading, objects    how real values come in, and are guarded as they do
    data, sequences, mappings, sets
                        constants, and what containers hold
    calls, attributes, operators, iteration, generators, exceptions, imports
                        Python's own protocols, each written once
    tensor_inputs, tensor_ops, torch_callables, graph
                        how a tensor becomes an input, and an operation on it a node
    kinds               how a plug-in adds a kind of value
    registry, models/, stand_ins/
                        what is written in C, and so has no bytecode to inline

The rest can wait until you meet it:

    numbers             sizes and numbers that change from call to call
    torch_state         grad mode, autocast and other switches
    patches             guards that an op has not been monkey-patched
    journal             writes to objects from outside
    effects             writes to the inputs of a graph
    lifetimes           objects whose death can be seen
    steps               notes for the stepper

The protocols call each other as Python's do, so these modules import each other by name.
Tracing never changes a real object. Dynamo: `symbolic_convert.py` and `variables/`.
"""
