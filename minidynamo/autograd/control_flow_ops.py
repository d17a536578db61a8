"""The ops `cond` and `while_loop`, and their lowering.

Python makes the choice, or runs the loop. Each of the two subgraphs is compiled by itself, and to
the graph around them all that is one opaque call. As in torch, the op saves only its inputs, and
its backward pass runs it again and differentiates that.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from minidynamo import events
from minidynamo.autograd import callbacks
from minidynamo.autograd.forward import require_plugin
from minidynamo.events.lowering import GraphLowered
from minidynamo.lowering import graphs, pipeline
from minidynamo.lowering.graphs import CannotLower, Function
from minidynamo.lowering.recording import HIGHER_ORDER_OPS
from minidynamo.tensors import FakeTensor, global_state
from minidynamo.tensors.operators import tensors_in

_SWITCHES = (
    *callbacks.OFF_IN_A_BACKWARD_PASS,
    *map(global_state.autocast_dtype, global_state.AUTOCAST_DEVICES),
)


def cond(if_true: Any, if_false: Any, pred: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    return Flow("cond", if_true, if_false).apply([pred.detach()], operands)


def while_loop(test: Any, body: Any, carried: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    return Flow("while_loop", test, body).apply(carried, operands)


class Flow:
    """One use of an op. Both passes run under the grad mode and autocast that hold now."""

    def __init__(self, name: str, first: Any, second: Any) -> None:
        self.name, self.last_subgraph = name, second
        self.parts = [*map(callbacks.without_wrapper, (first, second))]
        self.switches = global_state.snapshot(_SWITCHES)

    def apply(self, own: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
        """`own` has the predicate, or what is carried."""
        if callbacks.is_being_recorded():
            raise RuntimeError("a branch or a loop cannot be recorded by running it")
        inputs, self.own_count = [*own, *operands], len(own)
        self.is_tensor = [isinstance(each, torch.Tensor) for each in inputs]
        tensors, numbers = tensors_in(inputs), [x for x in inputs if not torch.is_tensor(x)]
        self.needs_grad = [torch.is_grad_enabled() and each.requires_grad for each in tensors]

        def differentiate(*gradients_and_tensors: Any) -> tuple[Any, ...]:
            given = [*gradients_and_tensors]
            found: Any = self.call("backward", given, numbers)
            if self.name == "while_loop" and torch.is_grad_enabled():
                found = callbacks.custom_backward(_refuse_second_derivative, None, given, found)
            found = iter(found)
            return tuple(next(found) if needed else None for needed in self.needs_grad)

        results = self.call("forward", tensors, numbers)
        if not any(self.needs_grad):
            return tuple(results)
        return callbacks.custom_backward(differentiate, None, tensors, results, saved=tensors)

    def call(self, method: str, tensors: list[Any], numbers: list[Any]) -> list[Any]:
        """Fakes get the op, which will call the method when the compiled graph runs."""
        if not any(isinstance(each, FakeTensor) for each in tensors):
            return getattr(self, method)(tensors, numbers)
        _FLOWS[number := next(_NUMBERS)] = self
        op = getattr(torch.ops.minidynamo, self.name + _SUFFIXES[method]).default
        with torch.no_grad():
            return op(number, tensors, numbers)

    def forward(self, tensors: list[Any], numbers: list[Any]) -> list[Any]:
        leaves = [*map(_as_leaf, tensors, self.needs_grad)]
        return [each.detach() for each in self.run(leaves, numbers, is_backward=False)]

    def backward(self, tensors: list[Any], numbers: list[Any]) -> list[Any]:
        """From the results' gradients and the inputs, to a gradient for each input that needs one.
        It is zero for what only the other branch uses."""
        count = len(tensors) - len(self.needs_grad)
        leaves = [*map(_as_leaf, tensors[count:], self.needs_grad)]
        results = self.run(leaves, numbers, is_backward=True)
        wanted = [*itertools.compress(leaves, self.needs_grad)]
        pairs = [x for x in zip(results, tensors[:count], strict=True) if x[0].requires_grad]
        if not pairs:
            return [*map(torch.zeros_like, wanted)]
        ends, gradients = zip(*pairs, strict=True)
        return list(torch.autograd.grad(ends, wanted, gradients, materialize_grads=True))

    def run(self, leaves: list[Any], numbers: list[Any], is_backward: bool) -> Sequence[Any]:
        given = iter(numbers), iter(leaves)
        inputs = [next(given[is_tensor]) for is_tensor in self.is_tensor]
        own, operands = inputs[: self.own_count], inputs[self.own_count :]
        first, second = self.parts
        try:
            with callbacks.switched_to(self.switches, _SWITCHES):
                if self.name == "cond":
                    return (first if own[0] else second)(*operands)
                return _repeat(first, second, own, operands, is_backward)
        finally:
            torch.clear_autocast_cache()  # It holds casts of the leaves.


def _repeat(test: Function, body: Function, carried: Any, operands: Any, is_backward: bool) -> Any:
    """Torch's backward pass has two oddities, and so this has. It takes at least one turn. And it
    passes no gradient from turn to turn through a tensor that came in without needing one."""
    needs_grad = [each.requires_grad for each in carried]
    if not is_backward and not test(*carried, *operands)[0]:
        return [each.clone() for each in carried]
    while True:
        results = body(*carried, *operands)
        carried = [
            each if is_backward and needed and each.requires_grad else _as_leaf(each, needed)
            for each, needed in zip(results, needs_grad, strict=True)
        ]
        if not test(*carried, *operands)[0]:
            return results


def _refuse_second_derivative(*_: Any) -> Any:
    """Torch gives one that is not the loop's. For `cond` it gives none, and no error."""
    raise RuntimeError("a compiled torch.while_loop has no second derivative: use a Python loop")


def _as_leaf(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    if requires_grad or tensor.requires_grad:
        return tensor.detach().requires_grad_(requires_grad)
    return tensor


# Lowering. An op of an ATen graph knows its flow by a number.

_FLOWS: weakref.WeakValueDictionary[int, Flow] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_SUFFIXES = {"forward": "", "backward": "_backward"}


def _call(method: str, number: int, tensors: list[Any], scalars: list[Any]) -> list[Any]:
    return _FLOWS[number].call(method, tensors, scalars)


def _call_on_fakes(method: str, number: int, tensors: list[Any], scalars: list[Any]) -> list[Any]:
    flow = _FLOWS[number]
    if method == "forward":
        like = [x.meta["example_value"] for x in flow.last_subgraph.graph.output_node().args[0]]
    else:
        like = [*itertools.compress(tensors[-len(flow.needs_grad) :], flow.needs_grad)]
    layouts = (each.metadata.compacted() for each in like)
    return [torch.empty_strided(x.size, x.stride, dtype=x.dtype, device=x.device) for x in layouts]


_LIBRARY = torch.library.Library("minidynamo", "FRAGMENT")
for _op, _method in itertools.product(("cond", "while_loop"), _SUFFIXES):
    _name, _fake = _op + _SUFFIXES[_method], functools.partial(_call_on_fakes, _method)
    _LIBRARY.define(f"{_name}(int number, Tensor[] tensors, Scalar[] scalars) -> Tensor[]")
    _LIBRARY.impl(_name, functools.partial(_call, _method), "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")  # It uses autograd.
    torch.library.register_fake(f"minidynamo::{_name}", _fake, lib=_LIBRARY)


def _record(name: str, interpreter: Any, first: Any, second: Any, own: Any, operands: Any) -> Any:
    require_plugin(interpreter)
    carried, own = ([], [own.detach()]) if name == "cond" else (own, own)
    traced = (node.meta["example_value"] for node in second.graph.find_nodes(op="placeholder"))
    if any(each.stride() != like.stride() for each, like in zip(carried, traced, strict=False)):
        raise CannotLower("a loop starts from a tensor with other strides than its body gives")
    flow = Flow(name, first, second)
    flow.parts = [_compile(interpreter, each, [*carried, *operands]) for each in (first, second)]
    interpreter.kept_alive.append(flow)
    with interpreter.mode:
        return flow.apply(own, operands)


HIGHER_ORDER_OPS[cond] = functools.partial(_record, "cond")
HIGHER_ORDER_OPS[while_loop] = functools.partial(_record, "while_loop")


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
