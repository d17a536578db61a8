"""Kernels run on torch's own OpenMP workers, which do not survive a fork.

After each parallel op, those spin for some milliseconds in wait for the next. Threads of our own
would have to fight them for the cores, and took half as long again when we measured it.
"""

import os

is_forked = False
"""OpenMP would then wait for ever. A plug-in may be loaded too late to see the fork itself."""


def _after_fork() -> None:
    global is_forked
    is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
