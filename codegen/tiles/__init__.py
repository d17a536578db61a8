"""Plug-in: the tile runner, and the model of what its kernels cost."""
