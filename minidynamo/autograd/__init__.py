"""Plug-in: a compiled backward pass."""
