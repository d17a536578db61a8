"""torch's thread-local switches: grad mode, autocast and inference mode (Dynamo: `ctx_manager.py`).

`torch.no_grad` and the like are ordinary classes, inlined down to the C functions that get and
set a switch. A get is a guarded read. A set really happens, because fake tensors obey the
switches, and is undone when the trace ends. The graph repeats the sets that its ops need and
leaves all as it found it; what was changed for good is replayed as a side effect.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from minidynamo.guards.checks import Equal, Guard, is_exactly
from minidynamo.guards.sources import Apply, InstanceDict, Item, Known, Source
from minidynamo.tensors import global_state, torch_private
from minidynamo.tensors.global_state import GRAD_MODE, Switch, default_devices
from minidynamo.tracer.breaks import Break, LeaveUncompiled, Unsupported
from minidynamo.tracer.reading import constant_check
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Object

IS_INFERENCE = torch.Tensor.is_inference
FORWARD_AD_LEVEL = Item(InstanceDict(Known(forward_ad)), Known(torch_private.FORWARD_AD_LEVEL))

# While one of these getters gives something true, a graph would not mean what it says.
INTERCEPTORS: dict[str, Callable[[], Any]] = {
    "a torch dispatch mode": torch_private.dispatch_mode_count,
    "a torch.func transform": torch_private.is_transform_active,
    "torch.jit.trace": torch_private.is_jit_tracing,
}


class TorchState:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.guards: dict[tuple[Any, ...], Guard] = {}
        """By a getter and its arguments, the guard on what it gave when it was first called."""
        self.unguarded_inputs: list[Source] = []
        """The tensors that are taken, without a guard so far, not to be inference tensors."""
        self.at_entry: dict[Switch, Any] = {}
        """The switches that traced code has set, with the values that they had before."""
        self.in_graph: dict[Switch, Any] = {}
        """Their values at the end of the graph so far."""
        self.inference_modes: list[tuple[Object, torch.fx.Node, bool]] = []
        """Those that are open: the object, the node that entered it, and the grad mode before."""
        self.is_guarded = self.clears_autocast_cache = self.graph_must_clear_cache = False

    # Getting

    def guarded(self, getter: Callable[..., Any], *args: Any) -> Any:
        """Call a getter. Only the first answer is guarded: any change since is the trace's own."""
        value = getter(*args)
        if (getter, *args) not in self.guards:
            source = Apply(getter, *map(Known, args))
            check = Equal(source, value) if type(value) is tuple else constant_check(value, source)
            self.guards[getter, *args] = self.trace.guard(check)
        return value

    def guard_switch(self, switch: Switch) -> Any:
        return self.guarded(switch.getter, *switch.args)

    def guard_entry(self) -> None:
        """Guard what any op on tensors depends on. Pure Python needs none of it."""
        if self.is_guarded:
            return
        self.is_guarded = True
        active = [name for name, getter in INTERCEPTORS.items() if self.guarded(getter)]
        if self.guarded(torch_private.function_mode_count) and not self.guarded(default_devices):
            active.append("a torch function mode")
        depth = getattr(forward_ad, torch_private.FORWARD_AD_LEVEL)
        level = self.trace.guard(Equal(FORWARD_AD_LEVEL, depth))
        if depth >= 0:
            active.append("forward-mode differentiation")
        if active:
            raise self.give_way(active[0], *self.guards.values(), level)
        self.guarded(torch.is_inference_mode_enabled)
        self.guard_switch(GRAD_MODE)
        self.guard_switch(global_state.DEFAULT_DTYPE)

    def give_way(self, interceptor: str, *guards: Guard) -> LeaveUncompiled:
        self.trace.break_guards += guards
        return LeaveUncompiled(f"{interceptor} is active, and must see every op")

    def guard_ops(self, names: set[str], tensors: list[torch.Tensor]) -> None:
        """Guard the switches that can affect these ops, and no more: each guard costs a call."""
        for device in sorted({each.device.type for each in tensors}):
            for name in sorted(names):
                for switch in global_state.affecting(name):
                    if switch.device in (None, device):
                        self.guard_switch(switch)
            if device in global_state.AUTOCAST_DEVICES and self.may_autocast(device):
                if self.guard_switch(global_state.autocast_enabled(device)):
                    self.guard_switch(global_state.autocast_dtype(device))
                    self.guard_switch(global_state.AUTOCAST_CACHE)

    def may_autocast(self, device: str) -> bool:
        """Asking about all devices is quicker than about one, whose name torch has to parse."""
        can_ask = device in ("cpu", "cuda") and not self.at_entry
        return not can_ask or self.guarded(torch_private.is_any_autocast_enabled)

    def guard_autograd(self) -> None:
        """Guard what only matters to an op that autograd records."""
        if self.guard_switch(global_state.ANOMALY_MODE) and not self.trace.options.fullgraph:
            raise self.give_way("anomaly mode", self.guards[(global_state.ANOMALY_MODE.getter,)])
        while self.unguarded_inputs:
            source = self.unguarded_inputs.pop()
            self.trace.guard(is_exactly(Apply(IS_INFERENCE, source), False))

    # Setting. Until traced code has set a switch, `at_entry` is empty and none of this is needed.

    @contextlib.contextmanager
    def traced_inference_mode(self) -> Iterator[None]:
        """Only ops run in the inference mode that traced code has entered, not the tracer."""
        grad_mode = GRAD_MODE.get()
        with torch_private.InferenceMode(True):
            GRAD_MODE.set(grad_mode)
            yield

    def set(self, switch: Switch, value: Any) -> None:
        self.guard_entry()
        if switch not in self.at_entry:
            self.at_entry[switch] = self.in_graph[switch] = self.guard_switch(switch)
        try:
            switch.set(value)
        except (TypeError, RuntimeError) as error:
            raise Unsupported(Break.TENSOR_OP, f"{switch.setter.__name__}: {error}") from None

    def bring_graph_up_to_date(self, values: dict[Switch, Any] | None = None) -> None:
        """Add the nodes that give the switches these values, by default their present ones."""
        graph = self.trace.graph
        if self.graph_must_clear_cache and graph.op_count:
            graph.add("call_function", torch.clear_autocast_cache, (), {}, None)
        self.graph_must_clear_cache = False
        for switch, before in self.in_graph.items():
            value = switch.get() if values is None else values[switch]
            if value != before:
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
