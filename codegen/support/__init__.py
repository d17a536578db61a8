"""What generated code calls while it runs. Nothing here knows about graphs or the loop IR.

tiles.py       runs a NumPy kernel, tile by tile
buffers.py     the wrapper's tensors
unpatched.py   torch, without the user's monkey-patches
threads.py     whether torch's threads can still be used
"""

from minidynamo.codegen.support import threads  # It has to see every fork.
