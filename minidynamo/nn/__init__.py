"""Plug-in: sizes and kernels for the layers of neural networks."""
