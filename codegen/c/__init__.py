"""Plug-in: kernels in C."""
