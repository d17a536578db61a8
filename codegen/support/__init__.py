"""What generated code calls while it runs. Nothing here knows about graphs or the loop IR.

tiles.py       runs a NumPy kernel, tile by tile
buffers.py     the wrapper's tensors
checks.py      the errors that kernels cannot raise
unpatched.py   torch, without the user's monkey-patches

Plug-ins that run machine code share threads.py and floats.h, so that none needs another.
"""

from minidynamo.codegen.support import threads  # noqa: F401  It has to see every fork.
