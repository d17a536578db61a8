"""The symbolic interpreter: it runs bytecode on variables that stand for the real values.

One call, in the order in which it passes through:

    values, trace       what the interpreter computes with, and the state of one run
    root, frame         the frame that the hook handed over, and the loop over its instructions
    opcodes/            one handler for each instruction
    reading, tensor_inputs
                        how real values come in, and are guarded as they do
    operators, attributes, calls
                        Python's own protocols, each written once
    tensor_ops, graph   how an op on tensors becomes a node; `torch_callables` says what is one
    breaks              why a graph may end early

The rest can wait until you meet it:

    registry, models/   what is written in C, and so has no bytecode to inline
    objects, sequences, mappings, data
                        what objects and containers hold, and constants
    iteration, exceptions
                        loops, and exceptions on their way to a handler
    numbers             sizes and numbers that change from call to call
    torch_state         grad mode, autocast and other switches
    patches             guards that an op has not been monkey-patched
    journal             writes to objects from outside
    effects             writes to the inputs of a graph
    lifetimes           objects whose death can be seen
    kinds               how a plug-in adds a kind of value

The modules form five layers, and each imports only from its own and those before it: the state of
a trace, the contents of values, torch, Python's protocols, the interpreter. Within a layer, those
that call each other, as calls and attributes do in Python, import each other by name.
Tracing never changes a real object. Dynamo: `symbolic_convert.py` and `variables/`.
"""
