"""What happens when a graph raises at run time, on a bad index for example.

Side effects are replayed after the graph, so none has happened yet. Undo the little that the graph
itself did, and the segment can run again uncompiled. It then raises at the right line, inside
the right handler, after the right effects.
"""

import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.fx import GraphModule

from minidynamo._runtime import RUN_UNCOMPILED
from minidynamo.backends import compiler_for, eager
from minidynamo.errors import MinidynamoError
from minidynamo.tensors import FakeTensor, torch_private
from minidynamo.tensors.effects import random_state, set_random_state
from minidynamo.tensors.operators import tensors_in
from minidynamo.tracer.graph import GraphBuilder
from minidynamo.tracer.torch_state import Switch


@dataclass(frozen=True)
class Snapshot:
    copies: dict[int, Any]
    versions: dict[int, int]
    random_states: dict[torch.device, torch.Tensor]

    def rewind_generators(self) -> None:
        for device, state in self.random_states.items():
            set_random_state(device, state)


@dataclass
class Recovery:
    graph: GraphModule
    switches: dict[Switch, Any]
    on_fault: Callable[[Exception], None] | None
    """None if the graph must not run twice. Its errors then leave the function as they are."""
    saved: tuple[int, ...] = ()
    """The positions of the inputs that may have been written when an op fails."""
    written: tuple[int, ...] = ()
    """The positions of the other written inputs. No op that is known to fail comes after them."""
    random_devices: tuple[torch.device, ...] = ()

    def plan_snapshot(self, graph: GraphBuilder) -> None:
        """For a graph that writes to an input, or draws random numbers and may fail."""
        positions = {source: index for index, (source, _) in enumerate(graph.inputs.values())}
        written = {key: positions[x.source] for key, x in graph.written_inputs.items() if x.source}
        at_risk = 0 if self.graph.meta.get("writes_last") else graph.inputs_at_risk
        saved = {*graph.saved_inputs, *list(graph.written_inputs)[:at_risk]}
        self.saved = tuple(at for key, at in written.items() if key in saved)
        self.written = tuple(at for key, at in written.items() if key not in saved)
        if graph.is_random and graph.may_raise:
            examples = (node.meta.get("example_value") for node in self.graph.graph.nodes)
            devices = (each.device for each in examples if isinstance(each, FakeTensor))
            self.random_devices = tuple(dict.fromkeys(devices))

    def snapshot(self, *inputs: Any) -> Snapshot:
        return Snapshot(
            {position: copy_of(inputs[position]) for position in self.saved},
            self.versions(inputs),
            {device: random_state(device) for device in self.random_devices},
        )

    def versions(self, inputs: tuple[Any, ...]) -> dict[int, int]:
        tensors = (at for at in self.written if isinstance(inputs[at], torch.Tensor))
        counted = (at for at in tensors if not inputs[at].is_inference())
        return {at: torch_private.version_of(inputs[at]) for at in counted}

    def may_have_written_unseen(self) -> bool:
        """NumPy counts no writes. But an op that is known to fail comes before all of them."""
        writes = any(node.meta.get("written") for node in self.graph.graph.nodes)
        return bool(self.written and writes and not self.graph.meta["may_raise"])

    def __call__(self, error: BaseException, snapshot: Snapshot | None, *inputs: Any) -> Any:
        """Returns RUN_UNCOMPILED, or raises."""
        leave_inference_modes(error)
        self.restore_switches()
        if not self.on_fault or not is_from_an_op(error):
            raise error
        snapshot = snapshot or Snapshot({}, {}, {})
        # A number from a tensor that fails may do so only by our rounding, and is never our fault.
        reads_numbers = self.graph.meta["fake_mode"].shape_env.unbacked is not None
        is_foreseen = reads_numbers and isinstance(error, ArithmeticError | ValueError)
        if is_foreseen and self.versions(inputs) != snapshot.versions:
            raise error
        if is_foreseen and not snapshot.copies and not compiler_for(self.graph):
            snapshot.rewind_generators()
            return RUN_UNCOMPILED
        scratch = with_own_memory(inputs, (*self.saved, *self.written))
        for position, copy in snapshot.copies.items():
            memory_of(scratch[position])[...] = copy
        other = compiler_for(self.graph)
        with other.already_shown() if other else contextlib.nullcontext([]) as shown:
            is_our_fault = self.rehearse(scratch, snapshot) and not is_foreseen
            if is_our_fault:  # Nobody knows how far the compiled graph got.
                shown.clear()
            if is_our_fault or not self.graph.meta["may_raise"]:
                if self.versions(inputs) != snapshot.versions or self.may_have_written_unseen():
                    raise error
        for position, copy in snapshot.copies.items():
            written = differences(scratch[position], copy)  # The rest may be another thread's.
            memory_of(inputs[position])[written] = copy[written]
        if is_our_fault and not self.autograd_may_have_refused(inputs):
            self.on_fault(error)
        return RUN_UNCOMPILED

    def autograd_may_have_refused(self, inputs: tuple[Any, ...]) -> bool:
        """It forbids writes to some views, as of a leaf. The copies of a rehearsal are none."""
        views = tensors_in([inputs[at] for at in (*self.saved, *self.written)])
        needs_gradients = any(each.requires_grad for each in tensors_in(inputs))
        return needs_gradients and any(map(torch_private.is_view, views))

    def rehearse(self, scratch: list[Any], snapshot: Snapshot) -> bool:
        """Run the graph as it was traced. Returns whether that succeeds."""
        snapshot.rewind_generators()
        try:
            eager(self.graph, scratch)(*scratch)
        except Exception as again:
            leave_inference_modes(again)
            return False
        finally:
            self.restore_switches()
            snapshot.rewind_generators()
        return True

    def restore_switches(self) -> None:
        for switch, value in self.switches.items():
            switch.set(value)
        torch.clear_autocast_cache()


def copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()


def memory_of(value: Any) -> Any:
    """What to write through, unseen by autograd."""
    return value.data if isinstance(value, torch.Tensor) else value


def with_own_memory(inputs: tuple[Any, ...], written: tuple[int, ...]) -> list[Any]:
    """The inputs. Those that are written, and their aliases, get a copy of their memory."""
    tensors = [inputs[at] for at in written if isinstance(inputs[at], torch.Tensor)]
    copies = {x.untyped_storage().data_ptr(): x.untyped_storage().clone() for x in tensors}

    def moved(position: int, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x.copy("K") if position in written else x
        if (copy := copies.get(x.untyped_storage().data_ptr())) is None:
            return x
        return x.new_empty(0).set_(copy, x.storage_offset(), x.size(), x.stride())

    return [moved(*each) for each in enumerate(inputs)]


def differences(first: Any, second: Any) -> Any:
    """Where the bits of two tensors, or of two arrays, differ."""
    if isinstance(second, torch.Tensor):
        dense = [x.detach().clone(memory_format=torch.contiguous_format) for x in (first, second)]
        left, right = (x[..., None].view(torch.uint8) for x in dense)
    else:
        left, right = (x.copy()[..., None].view("uint8") for x in (first, second))
    return (left != right).any(-1)


def is_from_an_op(error: BaseException) -> TypeGuard[Exception]:
    """Ctrl-C is not. Nor is what a hook on saved tensors raises to stop a recomputation."""
    if isinstance(error, MinidynamoError):  # As from check mode.
        return False
    has_hooks = torch_private.saved_tensors_hooks() is not None
    return isinstance(error, (RuntimeError, IndexError, ValueError) if has_hooks else Exception)


def leave_inference_modes(error: BaseException) -> None:
    """An inference mode ends when its token dies, and the failed graph's frame still holds that."""
    traceback.clear_frames(error.__traceback__)
