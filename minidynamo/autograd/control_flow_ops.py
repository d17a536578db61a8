"""The ops `cond` and `while_loop`, and their lowering.

Python makes the choice, or runs the loop. Each of the two subgraphs is compiled by itself, and to
the graph around them all that is one opaque call. As in torch, the op saves only its inputs, and
its backward pass runs it again and differentiates that.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from minidynamo import events
from minidynamo.autograd.callbacks import (
    OFF_IN_A_BACKWARD_PASS,
    custom_backward,
    is_being_recorded,
    without_wrapper,
)
from minidynamo.autograd.recorded_callbacks import require_plugin, set_switches
from minidynamo.events.lowering import GraphLowered
from minidynamo.lowering import graphs, pipeline
from minidynamo.lowering.graphs import CannotLower, Function
from minidynamo.lowering.recording import HIGHER_ORDER_OPS
from minidynamo.tensors import global_state
from minidynamo.tensors.fake_tensor import Metadata
from minidynamo.tensors.operators import tensors_in

_SWITCHES = (
    *OFF_IN_A_BACKWARD_PASS,
    *map(global_state.autocast_dtype, global_state.AUTOCAST_DEVICES),
)


def cond(if_true: Any, if_false: Any, pred: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    branches = [*map(without_wrapper, (if_true, if_false))]
    return _apply(Flow(functools.partial(_choose, branches), [pred.detach(), *operands]))


def while_loop(test: Any, body: Any, carried: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    parts = [*map(without_wrapper, (test, body))]
    return _apply(Flow(functools.partial(_repeat, parts, len(carried)), [*carried, *operands]))


def _choose(branches: list[Function], inputs: list[Any], is_backward: bool) -> Any:
    (if_true, if_false), (pred, *operands) = branches, inputs
    return (if_true if pred else if_false)(*operands)


def _repeat(parts: list[Function], count: int, inputs: list[Any], is_backward: bool) -> Any:
    """Torch's backward pass has two oddities, and so this has. It takes at least one turn. And it
    passes no gradient from turn to turn through a tensor that came in without needing one."""
    (test, body), carried, operands = parts, inputs[:count], inputs[count:]
    needs_grad = [each.requires_grad for each in carried]
    if not is_backward and not test(*inputs)[0]:
        return [each.clone() for each in carried]
    while True:
        results = body(*carried, *operands)
        carried = [
            each if is_backward and needed and each.requires_grad else _as_leaf(each, needed)
            for each, needed in zip(results, needs_grad, strict=True)
        ]
        if not test(*carried, *operands)[0]:
            return results


def _as_leaf(value: Any, requires_grad: bool) -> Any:
    if requires_grad or getattr(value, "requires_grad", False):
        return value.detach().requires_grad_(requires_grad)
    return value


def needs_gradients(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(inputs))


class Flow:
    """One use of an op. Both passes run under the grad mode and autocast that hold now."""

    def __init__(self, run: Function, inputs: list[Any]) -> None:
        self.run, self.inputs = run, inputs
        self.needs_grad = [needs_gradients([each]) for each in inputs]
        self.switches = global_state.snapshot(_SWITCHES)

    @contextlib.contextmanager
    def _running(self, inputs: Sequence[Any]) -> Iterator[list[Any]]:
        before = global_state.snapshot(_SWITCHES)
        set_switches(self.switches, _SWITCHES)
        try:
            yield [*map(_as_leaf, inputs, self.needs_grad)]
        finally:
            set_switches(before, _SWITCHES)
            torch.clear_autocast_cache()  # It holds casts of those leaves.

    def forward(self, *inputs: Any) -> list[Any]:
        with self._running(inputs) as leaves:
            return [each.detach() for each in self.run(leaves, False)]

    def backward(self, *given: Any) -> list[Any]:
        """From the results' gradients and the inputs, to a gradient for each input that needs one.
        It is zero for what only the other branch uses."""
        count = len(given) - len(self.needs_grad)
        with self._running(given[count:]) as leaves:
            results = self.run(leaves, True)
        wanted = [*itertools.compress(leaves, self.needs_grad)]
        pairs = [x for x in zip(results, given[:count], strict=True) if x[0].requires_grad]
        if not pairs:
            return [*map(torch.zeros_like, wanted)]
        ends, gradients = zip(*pairs, strict=True)
        return list(torch.autograd.grad(ends, wanted, gradients, materialize_grads=True))


def _apply(flow: Flow, forward: Any = None, backward: Any = None) -> tuple[Any, ...]:
    inputs, flow.inputs = flow.inputs, []  # Only autograd may hold them.
    if forward is None and is_being_recorded():
        raise RuntimeError("a branch or a loop cannot be recorded by running it")
    numbers = [None if isinstance(each, torch.Tensor) else each for each in inputs]

    def differentiate(*given: Any) -> tuple[Any, ...]:
        count = len(given) - numbers.count(None)
        saved = iter(given[count:])
        values = [next(saved) if each is None else each for each in numbers]
        found = iter((backward or flow.backward)(*given[:count], *values))
        pairs = zip(numbers, flow.needs_grad, strict=True)
        return tuple(next(found) if needed else None for each, needed in pairs if each is None)

    return with_history((forward or flow.forward)(*inputs), tensors_in(inputs), differentiate)


def with_history(results: Any, inputs: Any, differentiate: Function | None) -> tuple[Any, ...]:
    if not needs_gradients(inputs):
        return tuple(results)
    return custom_backward(differentiate, None, inputs, results, saved=inputs)


# Lowering


@dataclass(eq=False)
class OpaqueCall:
    """A Python function as an op of an ATen graph, which knows it by a number."""

    function: Function
    results: list[Metadata]
    is_tensor: list[bool]


_CALLS: weakref.WeakValueDictionary[int, OpaqueCall] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def _call(number: int, tensors: list[Any], scalars: list[Any]) -> list[Any]:
    call, given = _CALLS[number], (iter(scalars), iter(tensors))
    return call.function(*(next(given[is_tensor]) for is_tensor in call.is_tensor))


def _call_on_fakes(number: int, tensors: list[Any], scalars: list[Any]) -> list[Any]:
    return [
        torch.empty_strided(each.size, each.stride, dtype=each.dtype, device=each.device)
        for each in _CALLS[number].results
    ]


_LIBRARY = torch.library.Library("minidynamo", "FRAGMENT")
for _name in ("cond", "cond_backward", "while_loop", "while_loop_backward"):
    _LIBRARY.define(f"{_name}(int number, Tensor[] tensors, Scalar[] scalars) -> Tensor[]")
    _LIBRARY.impl(_name, _call, "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")  # It uses autograd.
    torch.library.register_fake(f"minidynamo::{_name}", _call_on_fakes, lib=_LIBRARY)


def _opaque(interpreter: Any, name: str, function: Function, results: list[Metadata]) -> Function:
    def record(*args: Any) -> list[Any]:
        is_tensor = [isinstance(each, torch.Tensor) for each in args]
        call = _CALLS[number := next(_NUMBERS)] = OpaqueCall(function, results, is_tensor)
        interpreter.kept_alive.append(call)
        scalars = [each for each in args if not isinstance(each, torch.Tensor)]
        with torch.no_grad():
            return getattr(torch.ops.minidynamo, name).default(number, tensors_in(args), scalars)

    return record


def _compile(interpreter: Any, part: GraphModule, inputs: Sequence[Any]) -> Function:
    """For inputs that are laid out as these are."""
    copy, mode = graphs.copy_of(part), interpreter.mode
    for node, value in zip(copy.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["example_value"] = value
    observer, record = mode.observer, list[Any]()
    mode.observer = None
    try:
        with events.listening(record.append, is_watching=False):
            compiled = pipeline.lower(copy, inputs, interpreter.compiler)
    finally:
        mode.observer = observer
    for lowered in (each.graph_module for each in record if isinstance(each, GraphLowered)):
        lowered.meta.setdefault("subgraph", part.meta["subgraph"])  # For the views to name it.
    return compiled


def _record(interpreter: Any, name: str, flow: Flow, last_part: GraphModule) -> tuple[Any, ...]:
    outputs: Any = last_part.graph.output_node().args[0]
    results = [each.meta["example_value"].metadata.compacted() for each in outputs]
    wanted = [
        each.metadata.compacted() for each in itertools.compress(flow.inputs, flow.needs_grad)
    ]
    passes = (
        _opaque(interpreter, name, flow.forward, results),
        _opaque(interpreter, f"{name}_backward", flow.backward, wanted),
    )
    with interpreter.mode:
        return _apply(flow, *passes)


def record_cond(interpreter: Any, if_true: Any, if_false: Any, pred: Any, operands: Any) -> Any:
    require_plugin(interpreter)
    branches = [_compile(interpreter, each, operands) for each in (if_true, if_false)]
    flow = Flow(functools.partial(_choose, branches), [pred.detach(), *operands])
    return _record(interpreter, "cond", flow, if_false)


def record_while_loop(interpreter: Any, test: Any, body: Any, carried: Any, operands: Any) -> Any:
    require_plugin(interpreter)
    traced = (node.meta["example_value"] for node in body.graph.find_nodes(op="placeholder"))
    if any(each.stride() != like.stride() for each, like in zip(carried, traced, strict=False)):
        raise CannotLower("a loop starts from a tensor with other strides than its body gives")
    inputs = [*carried, *operands]
    parts = [_compile(interpreter, each, inputs) for each in (test, body)]
    flow = Flow(functools.partial(_repeat, parts, len(carried)), inputs)
    return _record(interpreter, "while_loop", flow, body)


HIGHER_ORDER_OPS[cond] = record_cond
HIGHER_ORDER_OPS[while_loop] = record_while_loop
