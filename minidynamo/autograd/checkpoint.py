"""`torch.utils.checkpoint.checkpoint`, as a higher-order op (Dynamo: `higher_order_ops.py`).

Its function becomes a subgraph, which the backward pass can run again.
"""

from collections.abc import Sequence
from typing import Any

import torch.utils.checkpoint
from torch.fx import Node

from minidynamo import tensors
from minidynamo.autograd.callbacks import register_hook
from minidynamo.autograd.recorded_callbacks import require_plugin
from minidynamo.autograd.subgraphs import (
    SubgraphBuilder,
    blamed_on,
    refuse,
    speculate,
    take_results,
)
from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Field
from minidynamo.lowering.recording import HIGHER_ORDER_OPS
from minidynamo.tracer import calls, data, reading
from minidynamo.tracer.breaks import Break
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Tensor, Tuple, Variable, reachable

# The options of checkpoint(), and the values that it takes. Only the first two change a result.
OPTIONS: dict[str, tuple[Any, ...]] = {
    "use_reentrant": (False, True),
    "preserve_rng_state": (False, True),
    "determinism_check": ("default", "none"),
    "debug": (False, True),
    "early_stop": (False, True),
}


def checkpoint(body: Any, *args: Any, reentrant: Sequence[int] = ()) -> tuple[Any, ...]:
    """The op: run the graph `body`, and run it again in the backward pass.

    With `use_reentrant=True`, autograd sees only what the user's call had as arguments, which are
    at the places in `reentrant`. A backward pass of its own then fills the `.grad` of the others.
    """
    if any(isinstance(each, tensors.FakeTensor) for each in args) or not torch.is_grad_enabled():
        return body(*args)  # On fake tensors there is nothing to save.
    if not reentrant:
        return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False)
    others = [None if place in reentrant else each for place, each in enumerate(args)]

    def run(*seen: Any) -> Any:
        given = dict(zip(reentrant, seen, strict=True))
        return body(*(given.get(place, each) for place, each in enumerate(others)))

    seen = (args[place] for place in reentrant)
    return torch.utils.checkpoint.checkpoint(run, *seen, use_reentrant=True)


def record_checkpoint(interpreter: Any, body: Any, *args: Any, reentrant: Any = ()) -> Any:
    """Lowering inlines the body, and tags its nodes for the partitioner to recompute."""
    tags, outer = interpreter.tags, interpreter.tags["checkpoint"]
    tags["checkpoint"] = len(interpreter.recorder.builder.graph.nodes) if outer is None else outer
    if reentrant:
        require_plugin(interpreter)
        unseen = (each for place, each in enumerate(args) if place not in reentrant)
        interpreter.reentrant[tags["checkpoint"]] = {*map(id, unseen)}
    results = interpreter.run(body, args)
    tags["checkpoint"] = outer
    return results


HIGHER_ORDER_OPS[checkpoint] = record_checkpoint


@model(torch.utils.checkpoint.checkpoint)
def trace_checkpoint(
    trace: Trace, function: Variable, /, *args: Variable, **kwargs: Variable
) -> Variable:
    with blamed_on(Break.CHECKPOINT, "checkpoint()"):
        options = _take_options(trace, kwargs)
    trace.torch_state.guard_entry()
    if not (torch.is_grad_enabled() or options["use_reentrant"]):
        return calls.call(trace, function, list(args), kwargs)

    body, keywords = SubgraphBuilder(trace.graph), {}
    with blamed_on(Break.CHECKPOINT, "checkpoint()"):
        result = speculate(body, function, list(args), kwargs)
        if body.is_random and not options.get("preserve_rng_state", True):
            raise refuse("with preserve_rng_state=False it draws other numbers the second time")
        if options["use_reentrant"]:
            keywords["reentrant"] = _places_of_arguments(body, args)
            _check_reentrant_result(body, reading.read(trace, result))
    parts = (each for each in reachable(result) if isinstance(each, Tensor))
    outputs = [each for each in parts if each.node and each.node.graph is body.graph]
    name = f"checkpointed_{len(trace.graph.submodules)}"
    inputs = (body.install(name, [each.node for each in outputs]), *body.lifted)
    fakes = tuple(each.fake for each in outputs)
    node = trace.graph.add("call_function", checkpoint, inputs, keywords, fakes)
    take_results(trace, node, outputs)
    body.pass_on_effects()
    return result


def _take_options(trace: Trace, kwargs: dict[str, Variable]) -> dict[str, Any]:
    options = {name: data.to_python(trace, kwargs.pop(name)) for name in OPTIONS if name in kwargs}
    if options.get("use_reentrant") is None:
        raise refuse("without use_reentrant it gives a warning")
    if "context_fn" in kwargs:
        raise refuse("context_fn is not traced")
    is_misused = options["use_reentrant"] and (kwargs or options.get("debug"))
    if is_misused or any(value not in OPTIONS[name] for name, value in options.items()):
        raise refuse("its options do not fit")
    return options


# `use_reentrant=True` makes the call an `autograd.Function`. Sometimes that changes no gradient.


def _check_reentrant_result(body: SubgraphBuilder, result: Variable) -> None:
    if body.parent.parent or body.graph.find_nodes(op="call_function", target=register_hook):
        raise refuse("with use_reentrant=True it is in a subgraph, or registers a hook")
    items = (result.items or []) if isinstance(result, Tuple) and result.cls is tuple else [result]
    found = [each for each in reachable(result) if isinstance(each, Tensor)]
    inexact = [x for x in found if x.fake.is_floating_point() or x.fake.is_complex()]
    given = {each.fake_storage for each in body.given()}
    is_one = len(inexact) == 1 and inexact[0] in items and inexact[0].fake.requires_grad
    if not is_one or any(each.source or each.storage in given for each in found):
        raise refuse("with use_reentrant=True it does not give just one new tensor with a gradient")


def _places_of_arguments(body: SubgraphBuilder, args: Sequence[Variable]) -> tuple[int, ...]:
    """Among the inputs of the subgraph."""
    known = (getattr(each, "known", None) or each for each in args)
    nodes: list[Node | None] = [each.node for each in known if isinstance(each, Tensor)]
    places = []
    for place, node in enumerate(body.lifted):
        fake = node.meta["example_value"]
        if getattr(fake, "requires_grad", False) and node in nodes:
            places.append(place)
        elif getattr(fake, "grad_fn", None):
            raise refuse("with use_reentrant=True it uses an activation that is not an argument")
        elif getattr(fake, "requires_grad", False):  # It must be a leaf in every call.
            source, _ = body.parent.inputs.get(node) or (None, None)
            if source is None:
                raise refuse("with use_reentrant=True it uses a view that is not an argument")
            body.trace.guard(is_exactly(Field(source, "is_leaf"), True))
    if not places:
        raise refuse("with use_reentrant=True it uses no argument that needs a gradient")
    return tuple(places)
