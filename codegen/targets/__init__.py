"""The languages that a kernel can be printed in, and how "auto" chooses among them.

The core has one, in `numpy_target.py`. Each is added by `register_target` (Inductor:
`register_backend_for_device`).
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import dtype, fx

from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.sizes import Size
from minidynamo.plugins import Table
from minidynamo.tensors.expressions import Expr, Symbol


@dataclass(frozen=True)
class Signature:
    """What a kernel is called and what it takes, which is the same on every target."""

    name: str
    buffers: list[Buffer]

    numbers: dict[Expr, str]
    """The run-time numbers and their parameters. The wrapper does all arithmetic on them, so that
    it has Python's meaning, whatever the language of the kernel."""

    @staticmethod
    def of(kernel: Kernel, name: str) -> "Signature":
        found = kernel.run_time_sizes()
        found += [kernel.body[number].detail for number in kernel.numbers_of("argument")]
        # Sizes are named by us. Other symbols have the user's names, which a kernel may use itself.
        numbers = {
            size: str(size) if isinstance(size, Symbol) and size.is_size else f"n{place}"
            for place, size in enumerate(dict.fromkeys(found))
        }
        return Signature(name, kernel.buffers("load", "store"), numbers)

    @property
    def parameters(self) -> list[str]:
        return [buffer.name for buffer in self.buffers] + list(self.numbers.values())

    def spell(self, size: Size) -> str:
        return self.numbers[size] if isinstance(size, Expr) else str(size)


class Target(NamedTuple):
    print_kernel: Callable[[Kernel, Signature], str]
    spellings: Mapping[str, Any] | str
    """By the op of a statement. Or the name of the field of `ops.Op` that holds them."""
    print_definitions: Callable[[Sequence[tuple[Kernel, Signature, str]]], str]
    """Python that imports what the printed kernels need, and defines a function for each."""
    reserved: Collection[str]
    """The names that all this uses itself, which no variable may have."""
    devices: tuple[str, ...] = ("cpu",)
    dtypes: Collection[dtype] | None = None
    in_place: bool = True
    """Whether a kernel may be told to overwrite what it loads, and so to write to an input."""
    load: Callable[[str, Kernel, Signature], Callable[..., Any]] | None = None
    """Makes a kernel's function from its source, if the definitions do not."""
    check_available: Callable[[], object] | None = None
    """Raises `BackendUnavailableError` if this machine lacks something."""
    print_prologue: Callable[..., None] | None = None
    """`(wrapper, type of device)`: adds lines to the wrapper, before its first step."""


class CostModel(NamedTuple):
    """Tells "auto" its target, and which ops to leave to ATen, each with the reason."""

    target: str
    unprofitable: Callable[..., dict[fx.Node, str]]
    """`(kernels, the lazy values of each op)`, after fusion."""
    veto: Callable[..., str | None] = lambda node, results: None
    """`(op, its lazy values)`, before anything is fused."""
    too_small: Callable[[fx.Graph], dict[fx.Node, str]] = lambda graph: {}
    kernel_time: Any = None
    traffic_time: Any = None
    """In nanoseconds, of a kernel and of moving some bytes. NumPy programs ask the CPU's."""


TARGETS: Table[str, Target] = Table("targets")
"""By name, which is also that of a backend."""

COST_MODELS: Table[str, CostModel] = Table("cost models")
"""By type of device. Each is shown whole graphs, and judges the ops of its own device. Those of
a device without one are left to ATen."""


def register_target(name: str, *fields: Any, **more: Any) -> None:
    TARGETS[name] = Target(*fields, **more)
