"""Lower the two ops of callbacks.py.

They run on fakes as they would on real tensors. So when the backward pass is recorded, autograd
calls their subgraphs, whose ops then join the backward graph like any derivative's.
"""

from typing import Any

from torch.fx import GraphModule

from minidynamo.autograd import callbacks
from minidynamo.autograd.autograd_graph import edge_of
from minidynamo.autograd.forward import require_plugin
from minidynamo.lowering import graphs
from minidynamo.lowering.graphs import Function
from minidynamo.lowering.recording import HIGHER_ORDER_OPS, Interpreter
from minidynamo.tensors import global_state, torch_private


def record_hook(
    interpreter: Any, body: GraphModule, state: Any, tensor: Any, kept: Any = ()
) -> None:
    require_plugin(interpreter)
    hook = callbacks.hook_of(_run(interpreter, body), state, _read_late(interpreter, kept))
    interpreter.hooks[edge_of(tensor)].append(hook)
    interpreter.ports.append((edge_of(tensor), tensor.metadata, state))


def record_custom_backward(
    interpreter: Any, body: GraphModule, state: Any, inputs: Any, outputs: Any, **options: Any
) -> Any:
    require_plugin(interpreter)
    options["kept"] = _read_late(interpreter, options.get("kept", ()))
    if interpreter.node.meta.get("is_returned") and "dirty" not in options:
        outputs = [_as_new(interpreter, each, inputs, options["name"]) for each in outputs]
    arguments = (_run(interpreter, body), state, inputs, outputs)
    results = interpreter.mode.call(callbacks.custom_backward, arguments, options)
    interpreter.ports += [(edge_of(x), x.metadata, state) for x in results if x is not None]
    return results


HIGHER_ORDER_OPS[callbacks.register_hook] = record_hook
HIGHER_ORDER_OPS[callbacks.custom_backward] = record_custom_backward


def _as_new(interpreter: Any, output: Any, inputs: Any, name: str) -> Any:
    """The wrapper makes a returned view with real view ops, whose derivatives are not the user's.
    So a view that a Function gives must pass for a new tensor, which only shares the memory."""
    if output is None or not (torch_private.is_view(output) or any(output is x for x in inputs)):
        return output
    twin = interpreter.recorder.as_new(output)
    interpreter.views[id(twin)] = name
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
        mode = torch_private.pop_dispatch_mode()  # The interpreter enters it for each op.
        try:
            with callbacks.switched_to(global_state.snapshot()):  # The body may leave it changed.
                return interpreter.run(body, inputs)
        finally:
            torch_private.push_dispatch_mode(mode)

    return run
