"""Plug-in: passes, check mode, and guards and primitives of the user's own."""
