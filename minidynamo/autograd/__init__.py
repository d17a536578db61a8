"""Plug-in: a compiled backward pass. Without it, a graph that needs gradients runs as it is.

    training.py           the order of things, and the wrapper that ties them into autograd
    forward.py            records the forward pass, and which op made each autograd node
    backward.py           records the backward pass in stages, by running autograd_graph.py
    joint.py              splits that at what is best saved (partition.py, saving.py, same_bits.py)
    autograd_function.py  runs a stage, on what saved_tensors.py has checked

A double backward takes replay.py, with replay_plan.py, tapes.py and grafting.py.

subgraphs.py traces a function of the user's into a graph of its own, for these:

    checkpoint.py         `torch.utils.checkpoint`, with selective.py
    control_flow.py       `torch.cond` and `torch.while_loop`, with control_flow_ops.py
    functions.py          `autograd.Function`
    hooks.py              `Tensor.register_hook`

The last two run in the backward pass. late_tracing.py and closures.py trace them for that moment,
callbacks.py has their ops, and recorded_callbacks.py lowers those.
"""
