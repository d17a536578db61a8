"""What lowering did with a graph: each level that it went through, or why it ran as it is."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from minidynamo.events import Event

if TYPE_CHECKING:
    import torch.fx

Level = Literal["aten", "joint", "forward", "backward"]


@dataclass(frozen=True)
class GraphLowered(Event):
    """A graph of ATen ops. Every node has `meta["val"]` and a `stack_trace`.

    The levels are "aten" for a graph that needs no gradients, and otherwise "joint" followed by
    "forward" and "backward". All but "joint" go to the compiler, and there may be several of
    each. In the joint and backward graphs, `meta["backward"]` marks the nodes that compute
    gradients, and `meta["accumulates"]` those that add up the gradients of a tensor used twice.
    """

    level: Level
    graph_module: "torch.fx.GraphModule"


@dataclass(frozen=True)
class SavedTensor:
    name: str
    """The name of its node in the joint graph."""
    description: str
    """Its dtype and sizes, such as `float32[8, 768]`."""
    bytes: int
    """With symbolic sizes, in the call that was traced."""
    is_input: bool
    """An input is alive anyway, so saving it costs no memory."""
    stack_trace: str | None


@dataclass(frozen=True)
class GraphPartitioned(Event):
    """What the forward graph keeps for the backward graphs, and what they compute again."""

    saved: tuple[SavedTensor, ...]
    recomputed: tuple[str, ...]
    bytes_without_recomputation: int

    @property
    def saved_bytes(self) -> int:
        return sum(each.bytes for each in self.saved if not each.is_input)


@dataclass(frozen=True)
class GraphNotLowered(Event):
    """A graph runs as it is, op by op, because a compiled one would not be exact."""

    reason: str
    stack_trace: str | None = None


@dataclass(frozen=True)
class RanEagerly(Event):
    """One call of a lowered graph, forward or backward, was left to eager."""

    reason: str
