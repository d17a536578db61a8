"""From a graph of NumPy calls to fused kernels, through the same loop IR as for tensors.

There is no lowering to ATen, and nothing has to be translated: the graph runs as it is, and some
stretches of it are replaced.

    compiler.py     cuts the graph into stretches, and puts it together again
    layouts.py      where each array lies in memory
    regions.py      one stretch as lazy values, with its writes put off to the end
    rules.py        one NumPy call as a lazy value
    schedule.py     a region's kernels
    cost.py         under "auto", whether they pay
    wrapper.py      prints the function that calls them
    run_time.py     calls that function, or NumPy where it would not be exact
    temporaries.py  saves memory in the calls that are left
"""

from minidynamo.codegen.arrays.compiler import compile_arrays

__all__ = ["compile_arrays"]
