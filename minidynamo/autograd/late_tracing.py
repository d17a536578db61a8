"""Trace a callback now, as it will run later: in the backward pass.

It reads Python state when it runs, not when the forward pass did. The tracer guards each read only
once, so here it forgets all that it has read. The guards that it then adds are all that the
callback depends on. They are checked with the others, and again when the callback is due.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from minidynamo.autograd.callbacks import OFF_IN_A_BACKWARD_PASS, Callback, hold
from minidynamo.autograd.closures import Closure
from minidynamo.autograd.subgraphs import SubgraphBuilder, refuse, speculate
from minidynamo.guards.checks import Guard
from minidynamo.guards.program import GuardProgram
from minidynamo.guards.sources import Apply, Argument, Function, Known, Source
from minidynamo.rewrite.rebuild import Builder
from minidynamo.tensors import Storage
from minidynamo.tensors.operators import tensors_in
from minidynamo.tracer import numbers, reading, sequences, tensor_ops
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.journal import Journal
from minidynamo.tracer.registry import model_of_each
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import NONE, Constant, Tensor, Variable

Tensors = list[Tensor | None]


class CallbackBuilder(SubgraphBuilder):
    """Its gradients have no gaps. How the real ones will lie in memory, nobody can know yet."""


@model_of_each(torch.Tensor.stride, torch.Tensor.is_contiguous)
def ask_for_layout(question: Any, trace: Trace, /, *args: Variable, **kwargs: Variable) -> Variable:
    if isinstance(trace.graph, CallbackBuilder) and args:
        node = getattr(reading.read(trace, args[0]), "node", None)
        if node and node.graph is trace.graph.graph:
            raise _refuse_layout(question.__name__)
    return tensor_ops.record(trace, question, list(args), kwargs)


def _refuse_layout(name: str) -> Unsupported:
    return refuse(f"it calls {name}(), and the strides of a gradient are not known")


class Site:
    """Where a callback is handed to autograd. Some objections only show when the trace has ended,
    so `trace.at_end` calls each site, and the graph may yet break there."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.closure = trace, Closure(trace)
        self.number = sum(isinstance(each, type(self)) for each in trace.at_end)
        """It is the same in each trace, and so stands for the callback in `notes`."""
        self.step, self.stack = len(trace.step_starts) - 1, trace.user_stack()
        self.arguments: tuple[Node | None, Node | None] = None, None
        """The first two of its op: the subgraph, and the input that holds the Python state."""
        self.options: dict[str, Any] = {}
        """The keywords of its op."""

    def trace_callback(
        self, name: str, function: Any, held: list[Variable], outputs: Tensors, saved: Tensors
    ) -> Tensors:
        """Trace `function(*held, *gradients)`, which is ours and calls the user's, with a gradient
        for each of `outputs` that is not None. It must return a tuple of tensors and Nones.

        The subgraph takes the gradients, what was saved, and then all else that the callback holds.
        """
        trace, closure, body = self.trace, self.closure, CallbackBuilder(self.trace.graph)
        body.written_inputs, body.saved_inputs = {}, {}
        gradients = [body.parameter("gradient", x.fake) if x else NONE for x in outputs]
        first_guard, first_symbol = len(trace.guards), len(trace.symbols)
        with _with_nothing_read(trace), _as_in_a_backward_pass(trace):
            count = len({closure.save(each) for each in saved if each})
            held = [*map(closure.keep, held)]
            for tensor in closure.tensors:
                body.node_of(tensor)
            returned = reading.read(trace, speculate(body, Constant(function), [*held, *gradients]))
            results = [_tensor_or_none(trace, each) for each in sequences.items_of(trace, returned)]
            _refuse_what_differs_later(body)
            _set_autocast_in_full(body)
            subgraph = body.install_unless_refused(name.lower(), results)
            values, python = closure.in_python(function, held)
            closure.note_reads()
            inputs = _inputs_read(trace, first_symbol)
        guards = [x for x in trace.guards[first_guard:] if _is_late(trace, x, closure.roots)]
        callback = Callback(_program(guards, values, inputs), python)
        self.arguments = subgraph, _state_input(trace, f"{subgraph.target}_state", callback, values)
        lists = {"saved": tuple(body.lifted)[:count], "kept": tuple(body.lifted)[count:]}
        self.options = {key: nodes for key, nodes in lists.items() if nodes} | self.options
        return results

    def failure(self, reason: str) -> Unsupported:
        failure = Unsupported(Break.BACKWARD, reason, self.step)
        failure.stack = self.stack
        return failure


def memory_of(*nodes: Node) -> set[Storage]:
    return {each.fake_storage for each in tensors_in([x.meta["example_value"] for x in nodes])}


def note_what_the_caller_sees(builder: Builder, op: Any) -> None:
    """For recorded_callbacks.py: which tensors of the op share memory with one of the caller's."""
    returned = memory_of(*builder.outputs)
    op.meta["is_returned"] = not returned.isdisjoint(memory_of(op))
    op.meta["kept_and_seen"] = [
        place
        for place, node in enumerate(op.kwargs.get("kept", ()))
        if "read_late" not in node.meta
        if any(each in returned or each.is_input for each in memory_of(node))
    ]


def _tensor_or_none(trace: Trace, value: Variable) -> Tensor | None:
    if reading.is_none(trace, value):
        return None
    if not isinstance(tensor := reading.read(trace, value), Tensor):
        raise refuse(f"it returns a {tensor.cls.__name__} for a gradient")
    return tensor


@contextlib.contextmanager
def _with_nothing_read(trace: Trace) -> Iterator[None]:
    """Nor do the callback's ops count as ops of the forward pass, for its recovery from errors."""
    fresh: dict[str, Any] = {
        **{name: {} for name in ("objects", "class_attributes", "class_dicts", "reaches")},
        **{"compared": {}, "journal": Journal(trace), "irreversible": [], "custom_ops": []},
        **{"needs_recovery": False, "has_deferred_writes": False},
    }
    before = {name: getattr(trace, name) for name in fresh}
    vars(trace).update(fresh)
    try:
        yield
        trace.guard_aliasing()
    finally:
        vars(trace).update(before)


@contextlib.contextmanager
def _as_in_a_backward_pass(trace: Trace) -> Iterator[None]:
    """Without grad mode and autocast. No graph has to switch them: the engine does."""
    state = trace.torch_state
    state.bring_graph_up_to_date()
    clears_cache = state.clears_autocast_cache
    active = [each for each in OFF_IN_A_BACKWARD_PASS if each.get()]

    def turn(value: bool) -> None:
        for switch in active:
            state.set(switch, value)
            state.in_graph[switch] = value

    turn(False)
    yield
    turn(True)
    state.clears_autocast_cache = clears_cache


def _refuse_what_differs_later(body: SubgraphBuilder) -> None:
    if body.is_random:  # Stages run in another order than autograd's nodes, and more of them.
        raise refuse("it draws random numbers")
    if any("as_strided" in str(node.target) for node in body.graph.nodes):
        raise _refuse_layout("as_strided")


def _set_autocast_in_full(body: SubgraphBuilder) -> None:
    """A graph only sets the switches that it changes, but the backward pass may have any dtype."""
    enabling = body.graph.find_nodes(op="call_function", target=torch.set_autocast_enabled)
    if not enabling:
        return
    first = next(node for node in body.graph.nodes if node.op != "placeholder")
    with body.graph.inserting_before(first):
        for device in dict.fromkeys(str(node.args[0]) for node in enabling):
            dtype = body.trace.torch_state.guarded(torch.get_autocast_dtype, device)
            body.add("call_function", torch.set_autocast_dtype, (device, dtype), {}, None)
    body.add("call_function", torch.clear_autocast_cache, (), {}, None)


# What is checked again


def _inputs_read(trace: Trace, first_symbol: int) -> list[Source]:
    """The tensors and symbolic numbers that the callback has found by itself. The forward pass
    loads them for it, so they must still be the same when it runs."""
    if trace.symbols:
        numbers.collect_guards(trace)
    sources = [each.source for each in list(trace.symbols.values())[first_symbol:]]
    for each in trace.objects.values():
        if isinstance(each, Tensor) and each.source and each.node:
            each.node.meta["read_late"] = True
            sources.append(each.source)
    return sources


def _is_late(trace: Trace, guard: Guard, roots: list[Source]) -> bool:
    """Not those on torch's switches, nor on sizes of the forward pass, which cannot change."""

    def starts_at_a_root(source: Source) -> bool:
        if source in roots or isinstance(source, Argument | Function):
            return source in roots
        return all(map(starts_at_a_root, source.operands))

    is_on_a_switch = any(guard is each for each in trace.torch_state.guards.values())
    return not is_on_a_switch and all(map(starts_at_a_root, guard.check.sources))


def _program(guards: list[Guard], values: list[Source], outputs: list[Source]) -> Any:
    """For the guard machine, with the values that a call holds as its arguments."""

    class Late(GuardProgram):
        def add(self, operation: str, sources: tuple[Source, ...], constant: Any) -> int:
            for source in sources:
                if source in values and source not in self.registers:
                    self.registers[source] = super().add("argument", (), values.index(source))
            return super().add(operation, sources, constant)

    return Late(guards, [Apply(_tuple_of, *outputs)]).entry(None, lambda inputs: inputs)


def _tuple_of(*values: Any) -> tuple[Any, ...]:
    return values


def _state_input(trace: Trace, name: str, callback: Callback, values: list[Source]) -> Node:
    source = Apply(hold, Known(callback), *values)
    real = torch.empty(0, dtype=torch.uint8, device="cpu")
    source.name = name
    return trace.graph.node_of(Tensor(torch.Tensor, trace.fake_mode.from_real(real), source, real))
