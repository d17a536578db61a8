"""From an ATen graph to fused kernels in NumPy, C or Triton: our counterpart of Inductor.

`compiler.py` is the driver. In the order in which it uses them:

    translation.py   each op becomes a lazy value (values.py) by a rule of decompositions/
    scheduler.py     chooses which values get memory, and orders the calls to ATen
    nests.py         one value becomes a nest of loops (loops.py) over primitives (ops.py)
    placement.py     finds each nest a place among those calls, or a nest to merge with
    fusion.py        two nests become one
    memory.py        lets results overwrite what is no longer needed
    targets/         print each kernel (signature.py), as passes over a row (passes.py) or in two
                     stages (splitting.py)
    report.py        tells the record of events what was fused, and what was not
    wrapper.py       prints the function that calls the kernels and ATen (aten_calls.py)

Most of these compute with sizes.py, and the printers write with source.py. Generated code calls
support/ while it runs. arrays/ uses the same loop IR for graphs of NumPy calls.
"""

from minidynamo.codegen.compiler import check_available, compile_graph, target_names
from minidynamo.codegen.targets import numpy_target  # noqa: F401  It registers itself.

__all__ = ["check_available", "compile_graph", "target_names"]
