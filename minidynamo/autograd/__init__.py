"""Plug-in: a compiled backward pass. Without it, a graph that needs gradients runs as it is.

    training.py           the order of things, and the wrapper that ties them into autograd
    forward.py            records the forward pass, and which op made each autograd node
    backward.py           records the backward pass in stages, by running autograd_graph.py
    joint.py              splits that at what is best saved (partition.py, same_bits.py)
    autograd_function.py  runs a stage, on what saved_tensors.py has checked

A double backward takes replay.py, with replay_plan.py, tapes.py and grafting.py. checkpoint.py
traces `torch.utils.checkpoint`. engine.py has the private names of torch's autograd.
"""
