"""Plug-in: the tile runner, which makes NumPy kernels fast, and the model of what they cost.

    tile_programs.py   traces the function of a tile into a program for `runtime/tiles/`
    inner_loops.py     finds the C function behind each NumPy call
    stages.py          lets threads share a long reduction
    cost.py            tells "auto" which ops a kernel would make slower

Without it NumPy kernels run in plain Python, and "auto" leaves the CPU's ops to ATen and NumPy.
"""
