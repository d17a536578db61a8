"""From an ATen graph to fused kernels in NumPy, C or Triton: our counterpart of Inductor.

`compiler.py` is the driver. In the order in which it uses them:

    translation.py   each op becomes a lazy value (values.py) by a rule of decompositions/
    scheduler.py     chooses which values get memory, and orders kernels and calls to ATen
    nests.py         one value becomes a nest of loops (loops.py) over primitives (ops.py)
    fusion.py        two nests become one
    targets/         print each kernel
    wrapper.py       prints the function that calls the kernels and ATen
    report.py        tells whoever watches what was fused, and what was not

Most of these compute with sizes.py, and the printers write with source.py. Generated code calls
support/ while it runs. The other folders are plug-ins.
"""

from minidynamo.codegen.compiler import check_available, compile_graph, target_names
from minidynamo.codegen.targets import numpy_target  # It registers itself.
