"""What code generation did: the kernels that it made, and the module that calls them."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from minidynamo.events import Event
from minidynamo.events.tracing import Location, parse_stack


@dataclass(frozen=True)
class Origin:
    """Where an op comes from. One of the backward pass has the place of its forward op."""

    node: str
    stack_trace: str | None
    modules: tuple[tuple[str, str], ...]
    """The path and class of each module that was running, outermost first, such as
    `("self.h[2].attn", "Attention")`. They are noted only while somebody is watching."""
    captured: str
    """The name of the node of the captured graph that it was lowered from, if that was noted."""

    @staticmethod
    def of(node: Node) -> "Origin":
        modules, captured = node.meta.get("modules", ()), node.meta.get("captured", "")
        return Origin(node.name, node.stack_trace, modules, captured)

    @property
    def stack(self) -> tuple[Location, ...]:
        """The calling lines, outermost first, and last the op's own."""
        return parse_stack(self.stack_trace)


@dataclass(frozen=True)
class Refusal:
    """Why an op that feeds a kernel, or reads its result, is not a part of that kernel."""

    node: str
    """The neighbour's name in the ATen graph."""
    op: str
    reason: str
    origin: Origin

    def __str__(self) -> str:
        return f"{self.node} ({self.op}): {self.reason}"


@dataclass(frozen=True)
class KernelGenerated(Event):
    name: str
    target: str
    """The language of `source`: "numpy", "c" or "triton"."""
    source: str
    ops: tuple[str, ...]
    """The ATen ops that it fused, in the order of the graph, such as "aten.add.Tensor"."""
    nodes: tuple[str, ...]
    """The name in the ATen graph of each of `ops`."""
    refusals: tuple[Refusal, ...]
    bytes_read: int
    bytes_written: int
    """The memory traffic of one call, at the sizes that were traced."""
    loops: str
    """The loop IR that `source` was printed from. The next three fields hold it as data."""

    # The rest is `described` only for a watcher.
    sizes: tuple[str, ...] = ()
    reduced: frozenset[int] = frozenset()
    statements: tuple[Any, ...] = ()
    writes: tuple[str, ...] = ()
    """The dtype and sizes of each buffer that it stores to, such as `float32[8, 768]`."""
    origins: tuple[Origin, ...] = ()
    """For each of `nodes`."""
    line_origins: tuple[tuple[Origin, ...], ...] = ()
    """For each line of `source`, the ops that it works for."""

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written


@dataclass(frozen=True)
class WrapperGenerated(Event):
    source: str
    """The whole Python module that stands for one ATen graph."""
    kernels: tuple[str, ...]
    """The names of the kernels in it."""
    unfused: tuple[Refusal, ...]
    """The ops that it leaves to ATen, views aside, each with the reason."""
    line_origins: tuple[tuple[Origin, ...], ...] = ()
    """For each line of `source` that calls a library or a kernel, the ops that it runs."""
