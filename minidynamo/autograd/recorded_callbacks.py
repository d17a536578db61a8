"""Lower the two ops of callbacks.py.

They run on fakes as they would on real tensors. So when the backward pass is recorded, autograd
calls their subgraphs, whose ops then join the backward graph like any derivative's.
"""

from collections import defaultdict
from typing import Any

from torch.fx import GraphModule

from minidynamo.autograd import callbacks
from minidynamo.autograd.autograd_graph import Edge, Hooks, edge_of
from minidynamo.lowering import graphs
from minidynamo.lowering.graphs import Function, NeedsPlugin
from minidynamo.lowering.recording import HIGHER_ORDER_OPS, Interpreter
from minidynamo.tensors import FakeTensor, global_state, torch_private
from minidynamo.tensors.fake_tensor import Metadata


class Callbacks:
    """Those of one forward pass."""

    def __init__(self) -> None:
        self.hooks: Hooks = defaultdict(list)
        self.states: dict[Any, list[FakeTensor]] = defaultdict(list)
        """For each autograd node, the inputs that hold the state of its callbacks."""
        self.edges: dict[Edge, Metadata] = {}
        """The tensors whose gradients are given to a callback."""
        self.views: dict[int, str] = {}
        """By its id, each view that passes for a new tensor, and the Function that gave it."""

    def note(self, state: FakeTensor, tensors: list[Any]) -> None:
        self.edges |= {edge_of(each): each.metadata for each in tensors}
        for node in dict.fromkeys(each.grad_fn for each in tensors):
            self.states[node].append(state)


def record_hook(
    interpreter: Any, body: GraphModule, state: Any, tensor: Any, kept: Any = ()
) -> None:
    require_plugin(interpreter)
    found, kept = interpreter.callbacks, _read_late(interpreter, kept)
    found.hooks[edge_of(tensor)].append(callbacks.hook_of(_run(interpreter, body), state, kept))
    found.note(state, [tensor])


def record_custom_backward(
    interpreter: Any, body: GraphModule, state: Any, inputs: Any, outputs: Any, **options: Any
) -> Any:
    require_plugin(interpreter)
    found = interpreter.callbacks
    options["kept"] = _read_late(interpreter, options.get("kept", ()))
    if interpreter.node.meta.get("is_returned") and "dirty" not in options:
        outputs = [_as_new(interpreter, each, inputs, options["name"]) for each in outputs]
    arguments = (_run(interpreter, body), state, inputs, outputs)
    results = interpreter.mode.call(callbacks.custom_backward, arguments, options)
    found.note(state, [x for x in results if x is not None and x.grad_fn is not None])
    return results


HIGHER_ORDER_OPS[callbacks.register_hook] = record_hook
HIGHER_ORDER_OPS[callbacks.custom_backward] = record_custom_backward


def require_plugin(interpreter: Interpreter) -> None:
    """Lowering begins with the core's interpreter. These ops need the one in forward.py."""
    if not hasattr(interpreter, "callbacks"):
        raise NeedsPlugin("gradients")


def _as_new(interpreter: Any, output: Any, inputs: Any, name: str) -> Any:
    """The wrapper makes a returned view with real view ops, whose derivatives are not the user's.
    So a view that a Function gives must pass for a new tensor, which only shares the memory."""
    if output is None or not (torch_private.is_view(output) or any(output is x for x in inputs)):
        return output
    twin = interpreter.recorder.as_new(output)
    interpreter.callbacks.views[id(twin)] = name
    return twin


def _read_late(interpreter: Any, kept: Any) -> list[Any]:
    """The caller may write to a tensor that a callback holds but has not saved. So the callback
    gets it under a name of its own, from which nothing else is recomputed."""
    recorder, twins = interpreter.recorder, list(kept)
    for place in interpreter.node.meta.get("kept_and_seen", ()):
        twins[place] = recorder.as_new(kept[place])
        node = recorder.read(twins[place])
        node.meta["read_late"] = True
        graphs.mark(node, "result")
    return twins


def _run(interpreter: Interpreter, body: GraphModule) -> Function:
    def run(*inputs: Any) -> Any:
        switches = global_state.snapshot()
        mode = torch_private.pop_dispatch_mode()  # The interpreter enters it for each op.
        try:
            return interpreter.run(body, inputs)
        finally:
            torch_private.push_dispatch_mode(mode)
            set_switches(switches)

    return run


def set_switches(values: global_state.Snapshot, switches: Any = global_state.SWITCHES) -> None:
    for switch, value in zip(switches, values, strict=True):
        if switch.get() != value:  # Other threads share most switches, so touch no more.
            switch.set(value)
