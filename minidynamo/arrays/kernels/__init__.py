"""From a graph of NumPy calls to fused kernels, through the same loop IR as for tensors.

No NumPy call is lowered to ATen: the graph runs as it is, and some stretches of it are replaced.
`compiler.py` is the driver. In the order in which it uses them:

    layouts.py        where each array lies in memory
    groups.py         calls in a row become lazy values, with their writes put off to the end
    rules.py          one call becomes a lazy value
    schedule.py       makes the kernels of a group
    cost.py           under "auto", leaves to NumPy what they would make slower
    wrapper.py        prints them, and the function that calls them
    run_time.py       calls that function, or NumPy where it would not be exact
    replacements.py   puts that call in the place of the group
    tensor_runs.py    compiles the torch ops in between
    reuse.py          saves memory in the calls that are left
"""
