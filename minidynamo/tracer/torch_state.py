"""torch's thread-local switches: grad mode, autocast and inference mode (Dynamo: `ctx_manager.py`).

`torch.no_grad` and its kin are ordinary classes, inlined down to the C functions that get and
set a switch. A get is a guarded read. A set really happens, because fake tensors obey the
switches, and is undone when the trace ends. The graph repeats the sets that its ops need and
leaves all as it found it; what was changed for good is replayed as a side effect. NumPy's
floating-point error modes are switches too.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from minidynamo.guards.checks import Equal
from minidynamo.guards.sources import Apply, InstanceDict, Item, Known, Source
from minidynamo.tensors import Storage
from minidynamo.tracer import reading
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Object


@dataclass(frozen=True)
class Switch:
    getter: Callable[..., Any]
    setter: Callable[..., Any]
    args: tuple[Any, ...] = ()

    def get(self) -> Any:
        return self.getter(*self.args)

    def set(self, value: Any) -> None:
        self.setter(*self.args, value)


def autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def set_autocast_nesting(depth: int) -> None:
    difference = depth - autocast_nesting()
    for _ in range(abs(difference)):
        (torch.autocast_increment_nesting if difference > 0 else torch.autocast_decrement_nesting)()


def default_device() -> torch.device | None:
    """The device of the mode that `torch.set_default_device` installs, if no other is active."""
    match torch.overrides._get_current_function_mode_stack():
        case [mode] if type(mode).__name__ == "DeviceContext" and mode.device.type != "meta":
            return mode.device
    return None


GRAD_MODE = Switch(torch.is_grad_enabled, torch._C._set_grad_enabled)
AUTOCAST_NESTING = Switch(autocast_nesting, set_autocast_nesting)

# What must be quiet for a graph to mean what it says: each getter, and its value when it is.
INTERCEPTORS: dict[str, tuple[Callable[[], Any], Any]] = {
    "a torch dispatch mode": (torch._C._len_torch_dispatch_stack, 0),
    "a torch.func transform": (torch._C._are_functorch_transforms_active, False),
    "torch.jit.trace": (torch._C._is_tracing, False),
}


class TorchState:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.is_guarded = False
        self.at_entry: dict[Switch, Any] = {}
        """The switches that traced code has set, with the values that they had before."""
        self.in_graph: dict[Switch, Any] = {}
        """Their values at the end of the graph so far."""
        self.clears_autocast_cache = self.graph_must_clear_cache = False
        self.inference_modes: list[tuple[Object, torch.fx.Node, bool]] = []
        """Those that are open: the object, the node that entered it, and the grad mode before."""
        self.inference_storages: set[Storage] = set()
        self.raised_at_entry: bool | None = None
        """Whether NumPy's floating-point errors were exceptions, once that has been guarded."""

    def guarded(self, getter: Callable[..., Any], *args: Any) -> Any:
        """Call a getter. Unless the traced code set what it gets, guard the answer."""
        value = getter(*args)
        if not any((each.getter, each.args) == (getter, args) for each in self.at_entry):
            self.trace.guard(reading.constant_check(value, Apply(getter, *map(Known, args))))
        return value

    def guard_entry(self) -> None:
        """Guard what any op on tensors depends on. Pure Python needs none of it."""
        if self.is_guarded:
            return
        self.is_guarded = True
        first = len(self.trace.guards)
        active = [name for name, (get, quiet) in INTERCEPTORS.items() if self.guarded(get) != quiet]
        if self.guarded(torch._C._len_torch_function_stack) and not self.guarded(default_device):
            active.append("a torch function mode")
        if self.guard_forward_ad_level() >= 0:
            active.append("forward-mode differentiation")
        if active:
            self.trace.obstacles += self.trace.guards[first:]
            raise LeaveUncompiled(f"{active[0]} is active, and must see every op")

        for getter in (torch.is_grad_enabled, torch.is_inference_mode_enabled):
            self.guarded(getter)
        self.guarded(torch.get_default_dtype)
        if self.guarded(torch._C._is_any_autocast_enabled):
            for device in ("cpu", "cuda", "xpu", "mps"):
                if self.guarded(torch.is_autocast_enabled, device):
                    self.guarded(torch.get_autocast_dtype, device)

    def guard_forward_ad_level(self) -> int:
        forward_ad = torch.autograd.forward_ad
        level: Source = Item(InstanceDict(Known(forward_ad)), Known("_current_level"))
        self.trace.guard(Equal(level, forward_ad._current_level))
        return forward_ad._current_level

    def set(self, switch: Switch, value: Any) -> None:
        self.guard_entry()
        if switch not in self.at_entry:
            self.at_entry[switch] = self.in_graph[switch] = self.guarded(
                switch.getter, *switch.args
            )
        try:
            switch.set(value)
        except (TypeError, RuntimeError) as error:
            raise Unsupported(Break.TENSOR_OP, f"{switch.setter.__name__}: {error}") from None

    def clear_autocast_cache(self) -> None:
        torch.clear_autocast_cache()
        self.clears_autocast_cache = self.graph_must_clear_cache = True

    def bring_graph_up_to_date(self, values: dict[Switch, Any] | None = None) -> None:
        """Add the nodes that give the switches these values, by default their present ones."""
        graph = self.trace.graph
        if self.graph_must_clear_cache and graph.op_count:
            graph.add("call_function", torch.clear_autocast_cache, (), {}, None)
        self.graph_must_clear_cache = False
        for switch, before in self.in_graph.items():
            value = (
                values.get(switch, self.at_entry[switch]) if values is not None else switch.get()
            )
            if value != before and switch is not AUTOCAST_NESTING:
                graph.add("call_function", switch.setter, (*switch.args, value), {}, None)
                self.in_graph[switch] = value

    def current(self) -> dict[Switch, Any]:
        return {switch: switch.get() for switch in self.at_entry}

    @contextlib.contextmanager
    def as_at_entry(self) -> Iterator[None]:
        present = self.current()
        self.restore()
        yield
        for switch, value in present.items():
            switch.set(value)

    def restore(self) -> None:
        for switch, value in self.at_entry.items():
            switch.set(value)
        if any(switch.getter is torch.is_autocast_enabled for switch in self.at_entry):
            torch.clear_autocast_cache()  # It may hold casts of fake tensors.
