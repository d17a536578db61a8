"""The languages that a kernel can be printed in, and how "auto" chooses among them.

The core has one, in `numpy_target.py`. To add another, put a `Target` in `TARGETS` (Inductor:
`register_backend_for_device`). Targets share `passes.py`, which orders the passes over a row, and
`splitting.py`, for very long reductions.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import fx

from minidynamo.codegen.loops import Kernel
from minidynamo.codegen.signature import Signature
from minidynamo.plugins import Table


class Target(NamedTuple):
    devices: tuple[str, ...]
    column: str
    """The field of `ops.Op` that has its spellings of the primitives."""
    print_kernel: Callable[[Kernel, Signature], str]
    print_definitions: Callable[[Sequence[tuple[Kernel, Signature, str]]], str]
    """Python that imports what the printed kernels need, and defines a function for each."""
    reserved: Collection[str]
    """The names that all this uses itself, which no variable may have."""
    check_available: Callable[[], object] | None = None
    """Raises `BackendUnavailableError` if this machine lacks something."""
    print_prologue: Callable[..., None] | None = None
    """`(wrapper, type of device)`: adds lines to the wrapper, before its first step."""


class CostModel(NamedTuple):
    """Tells "auto" which ops to leave to ATen, each with the reason. Times are in nanoseconds."""

    too_small: Callable[[fx.Graph], dict[fx.Node, str]]
    veto: Callable[..., str | None]
    """`(op, its lazy values)`, before anything is fused."""
    unprofitable: Callable[..., dict[fx.Node, str]]
    """`(kernels, the lazy values of each op)`, after fusion."""
    kernel_time: Callable[..., float]
    traffic_time: Callable[..., float]


TARGETS: Table[str, Target] = Table("targets")
"""By name, which is also that of a backend."""

AUTO_TARGETS: Table[str, str] = Table("auto targets")
"""The target of "auto" for a type of device. The ops of other devices are left to ATen."""

COST_MODELS: Table[str, CostModel] = Table("cost models")
"""By type of device."""
