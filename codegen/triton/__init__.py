"""Plug-in: kernels in Triton."""
