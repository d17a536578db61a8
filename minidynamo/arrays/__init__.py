"""NumPy arrays without data: what the tracer computes with in a NumPy program.

A NumPy call is recorded as it is, and real NumPy says what it gives, so there are no rules of ours
for dtypes, scalars or views. Dynamo translates NumPy to torch instead, in `torch._numpy`.

Read `fake_array`, then `functions` for the calls that are recorded, and `probes` for how NumPy is
asked. arrays/array_ops.py puts them together.
"""

from torch.fx import Node

from minidynamo.arrays.error_modes import set_error_mode
from minidynamo.arrays.fake_array import FakeArray

__all__ = ["FakeArray", "is_array_node"]


def is_array_node(node: Node) -> bool:
    """Whether a node of a traced graph is NumPy's and not torch's.

    A call has `meta["written"]`, the storages that it writes, and `meta["may_raise"]`.
    """
    return (
        "written" in node.meta
        or isinstance(node.meta.get("example_value"), FakeArray)
        or node.target is set_error_mode
    )
