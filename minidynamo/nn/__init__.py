"""Plug-in: neural networks. Compiled modules, and sizes and kernels for layers and rarer ops.

Without it, a compiled module can only be called, and such an op is probed with its sizes
specialized, and runs in ATen.

    compiled_module.py    the proxy that `compile` returns for an `nn.Module`
    layer_rules.py        the sizes of the results of layers; tensor_rules.py, of the rarer ops
    substitutes.py        `interpolate`, `one_hot` and `x[i]`, by ops that have rules
    functional_twins.py   batch norm and dropout, without their writes
    channels_last.py      the layout in which a chain of convolutions runs
    decompositions/       activations, normalizations and losses, as primitives that fuse
"""
