"""`torch.utils.checkpoint.checkpoint`, as a higher-order op (Dynamo: `higher_order_ops.py`).

Its function becomes a subgraph, which the backward pass can run again.
"""

from collections.abc import Sequence
from typing import Any

import torch.utils.checkpoint
from torch.fx import Node

from minidynamo.autograd import selective
from minidynamo.autograd.callbacks import register_hook
from minidynamo.autograd.forward import require_plugin
from minidynamo.autograd.selective import Saves
from minidynamo.autograd.subgraphs import SubgraphBuilder, add_op, blamed_on, refuse, speculate
from minidynamo.autograd.tapes import Tape
from minidynamo.guards.checks import is_exactly
from minidynamo.guards.sources import Field
from minidynamo.lowering.recording import HIGHER_ORDER_OPS
from minidynamo.tensors import FakeTensor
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


def checkpoint(
    body: Any, *args: Any, reentrant: Sequence[int] = (), saves: Saves = ()
) -> tuple[Any, ...]:
    """The op: run the graph `body`, and run it again in the backward pass.

    With `use_reentrant=True`, autograd sees only what the user's call had as arguments, which are
    at the places in `reentrant`. A backward pass of its own then fills the `.grad` of the others.
    `saves` has the ops that a selective checkpoint does not run again.
    """
    if any(isinstance(each, FakeTensor) for each in args) or not torch.is_grad_enabled():
        return body(*args)  # On fake tensors there is nothing to save.
    if not reentrant:
        options: Any = {"context_fn": lambda: selective.contexts_for(saves)} if saves else {}
        return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False, **options)
    others = [None if place in reentrant else each for place, each in enumerate(args)]

    def run(*seen: Any) -> Any:
        given = dict(zip(reentrant, seen, strict=True))
        return body(*(given.get(place, each) for place, each in enumerate(others)))

    seen = (args[place] for place in reentrant)
    return torch.utils.checkpoint.checkpoint(run, *seen, use_reentrant=True)


def record_checkpoint(
    interpreter: Any, body: Any, *args: Any, reentrant: Any = (), saves: Saves = ()
) -> Any:
    """Lowering inlines the body, and tags its nodes for the partitioner to recompute."""
    tags, outer = interpreter.tags, interpreter.tags["checkpoint"]
    nodes = interpreter.recorder.builder.graph.nodes
    first = len(nodes)
    tags["checkpoint"] = first if outer is None else outer
    if reentrant:
        require_plugin(interpreter)
        unseen = (each for place, each in enumerate(args) if place not in reentrant)
        interpreter.reentrant[tags["checkpoint"]] = {*map(id, unseen)}
    results = interpreter.run(body, args)
    if saves and outer is None:  # A checkpoint around this one keeps nothing.
        number = selective.numbering()
        for node in [*nodes][first:]:
            node.meta["must_save"] = number(node.target) in saves
    tags["checkpoint"] = outer
    return results


HIGHER_ORDER_OPS[checkpoint] = record_checkpoint


@model(torch.utils.checkpoint.checkpoint)
def trace_checkpoint(
    trace: Trace, function: Variable, /, *args: Variable, **kwargs: Variable
) -> Variable:
    trace.torch_state.guard_entry()
    body, keywords = SubgraphBuilder(trace.graph), dict[str, Any]()
    with blamed_on(Break.CHECKPOINT, "checkpoint()"):
        options = _take_options(trace, kwargs)
        context_fn = kwargs.pop("context_fn", None)
        is_needed = torch.is_grad_enabled() or options["use_reentrant"]
        with Tape(trace.fake_mode) as tape:
            result = speculate(body, function, list(args), kwargs) if is_needed else None
        if context_fn and (saves := selective.ask_policy(body, context_fn, tape.ops)):
            keywords["saves"] = saves
        if body.is_random and not options.get("preserve_rng_state", True):
            raise refuse("with preserve_rng_state=False it draws other numbers the second time")
        if result and options["use_reentrant"]:
            keywords["reentrant"] = _places_of_arguments(body, args)
            _check_reentrant_result(body, reading.read(trace, result))
    if result is None:
        return calls.call(trace, function, list(args), kwargs)
    parts = (each for each in reachable(result) if isinstance(each, Tensor))
    outputs = [each for each in parts if each.node and each.node.graph is body.graph]
    subgraph = body.install(f"checkpointed_{len(trace.graph.submodules)}", outputs)
    add_op(trace, checkpoint, (subgraph, *body.lifted), keywords, outputs)
    body.pass_on_effects()
    return result


def _take_options(trace: Trace, kwargs: dict[str, Variable]) -> dict[str, Any]:
    options = {name: data.to_python(trace, kwargs.pop(name)) for name in OPTIONS if name in kwargs}
    if options.get("use_reentrant") is None:
        raise refuse("without use_reentrant it gives a warning")
    is_misused = options["use_reentrant"] and (kwargs or options.get("debug"))
    is_misused = is_misused or (options.get("debug") and "context_fn" in kwargs)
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
