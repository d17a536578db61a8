"""`torch.utils.checkpoint.checkpoint`, as a higher-order op (Dynamo: `higher_order_ops.py`).

Its function becomes a subgraph, which the backward pass can run again.
"""

from typing import Any

import torch.utils.checkpoint

from minidynamo import tensors
from minidynamo.autograd.subgraphs import SubgraphBuilder, blamed_on, speculate, take_results
from minidynamo.lowering.recording import HIGHER_ORDER_OPS, Interpreter
from minidynamo.tracer import calls, data
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Tensor, Variable, reachable

# The options of checkpoint(), and the values for which the subgraph does the same.
OPTIONS = {"use_reentrant": False, "preserve_rng_state": True, "debug": False, "early_stop": True}


def checkpoint(body: Any, *args: Any) -> tuple[Any, ...]:
    """The op: run the graph `body`, and run it again in the backward pass.

    On fake tensors there is nothing to save, so the body just runs.
    """
    if any(isinstance(each, tensors.FakeTensor) for each in args) or not torch.is_grad_enabled():
        return body(*args)
    return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False)


def record_checkpoint(interpreter: Interpreter, body: Any, *args: Any) -> Any:
    """Lowering inlines the body, and tags its nodes for the partitioner to recompute."""
    tags, outer = interpreter.tags, interpreter.tags["checkpoint"]
    tags["checkpoint"] = len(interpreter.recorder.builder.graph.nodes) if outer is None else outer
    results = interpreter.run(body, args)
    tags["checkpoint"] = outer
    return results


HIGHER_ORDER_OPS[checkpoint] = record_checkpoint


@model(torch.utils.checkpoint.checkpoint)
def trace_checkpoint(
    trace: Trace, function: Variable, /, *args: Variable, **kwargs: Variable
) -> Variable:
    options = {name: data.to_python(trace, kwargs.pop(name)) for name in OPTIONS if name in kwargs}
    is_plain = "use_reentrant" in options and options.items() <= OPTIONS.items()
    if not is_plain or kwargs.keys() & {"context_fn", "determinism_check"}:
        reason = "checkpoint() is only traced with use_reentrant=False and its other defaults"
        raise Unsupported(Break.UNKNOWN_CALL, reason)
    trace.torch_state.guard_entry()
    if not torch.is_grad_enabled():
        return calls.call(trace, function, list(args), kwargs)

    body = SubgraphBuilder(trace.graph)
    with blamed_on(Break.CHECKPOINT, "checkpoint()"):
        result = speculate(body, function, list(args), kwargs)
    parts = (each for each in reachable(result) if isinstance(each, Tensor))
    outputs = [each for each in parts if each.node and each.node.graph is body.graph]
    name = f"checkpointed_{len(trace.graph.submodules)}"
    inputs = (body.install(name, [each.node for each in outputs]), *body.lifted)
    fakes = tuple(each.fake for each in outputs)
    take_results(trace, trace.graph.add("call_function", checkpoint, inputs, {}, fakes), outputs)
    body.pass_on_effects()
    return result
