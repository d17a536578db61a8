"""Plug-in: the target "triton", which is also the choice of "auto" for CUDA.

triton_target.py      prints a kernel, and the Python that launches it
triton_functions.py   the primitives that Triton lacks
triton_blocks.py      chooses the size of a block, at each launch
triton_launch.py      launches on a GPU, or in Triton's interpreter
triton_cost.py        leaves to ATen the ops whose kernels would not pay for their launch
rehearsals.py         compiles the kernels before an input is written or freed
"""
