"""What happens when a graph raises at run time, on a bad index for example.

Side effects are replayed after the graph, so none has happened yet. Undo the little that the graph
itself did, and the segment can run again uncompiled. It then raises at the right line, inside
the right handler, after the right effects.
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.fx import GraphModule

from minidynamo._runtime import RUN_UNCOMPILED
from minidynamo.errors import MinidynamoError
from minidynamo.tracer.torch_state import Switch


@dataclass(frozen=True)
class Snapshot:
    copies: dict[int, Any]
    versions: dict[int, int]
    random_states: dict[torch.device, torch.Tensor]


@dataclass(frozen=True)
class Recovery:
    graph: GraphModule
    switches: dict[Switch, Any]
    saved: tuple[int, ...]
    """The positions of the inputs that may have been written when an op fails."""
    written: tuple[int, ...]
    """The positions of the other written inputs. No op that is known to fail comes after them."""
    random_devices: tuple[torch.device, ...]
    on_fault: Callable[[Exception], None]

    @property
    def needs_snapshot(self) -> bool:
        return bool(self.saved or self.written or self.random_devices)

    def snapshot(self, *inputs: Any) -> Snapshot:
        return Snapshot(
            {position: copy_of(inputs[position]) for position in self.saved},
            self.versions(inputs),
            {device: generator_of(device).get_state() for device in self.random_devices},
        )

    def versions(self, inputs: tuple[Any, ...]) -> dict[int, int]:
        tensors = (at for at in self.written if isinstance(inputs[at], torch.Tensor))
        return {at: inputs[at]._version for at in tensors if not inputs[at].is_inference()}

    def may_have_written_unseen(self) -> bool:
        """NumPy counts no writes. But an op that is known to fail comes before all of them."""
        writes = any(node.meta.get("written") for node in self.graph.graph.nodes)
        return bool(self.written and writes and not self.graph.meta["may_raise"])

    def __call__(self, error: BaseException, snapshot: Snapshot | None, *inputs: Any) -> Any:
        """Returns RUN_UNCOMPILED, or raises."""
        leave_inference_modes(error)
        if not is_from_an_op(error) or not self.undo(snapshot, inputs):
            self.restore_switches()
            raise error
        if not self.written:
            # If the graph as it was traced does not fail, then the backend is at fault.
            try:
                self.graph.forward(*inputs)
            except Exception as again:
                leave_inference_modes(again)
            else:
                self.undo(snapshot, inputs)
                self.on_fault(error)
            self.undo(snapshot, inputs)
        return RUN_UNCOMPILED

    def restore_switches(self) -> None:
        for switch, value in self.switches.items():
            switch.set(value)
        torch.clear_autocast_cache()

    def undo(self, snapshot: Snapshot | None, inputs: tuple[Any, ...]) -> bool:
        self.restore_switches()
        if snapshot is None:
            return True
        if self.versions(inputs) != snapshot.versions or self.may_have_written_unseen():
            return False
        for position, copy in snapshot.copies.items():
            if isinstance(copy, torch.Tensor):
                inputs[position].data.copy_(copy)
            else:
                inputs[position][...] = copy
        for device, state in snapshot.random_states.items():
            generator_of(device).set_state(state)
        return True


def copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()


def is_from_an_op(error: BaseException) -> TypeGuard[Exception]:
    """Ctrl-C is not. Nor is what a hook on saved tensors raises to stop a recomputation."""
    if isinstance(error, MinidynamoError):  # As from check mode.
        return False
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return isinstance(error, (RuntimeError, IndexError, ValueError) if has_hooks else Exception)


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


def leave_inference_modes(error: BaseException) -> None:
    """An inference mode ends when its token dies, and the failed graph's frame still holds that."""
    traceback.clear_frames(error.__traceback__)
