"""Tracing `torch.cond` and `torch.while_loop` (Dynamo: `CondHigherOrderVariable`).

Each has two functions, which become two subgraphs with the same inputs. Torch has rules for these
functions. Where one is broken, the graph breaks, and the real call raises its own error.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from minidynamo.autograd import control_flow_ops
from minidynamo.autograd.callbacks import register_hook
from minidynamo.autograd.subgraphs import (
    SubgraphBuilder,
    blamed_on,
    refuse,
    speculate,
    take_results,
)
from minidynamo.tensors import FakeTensor, Storage, expression_of, hint_of, operators
from minidynamo.tracer import calls, data, mappings, numbers, reading, sequences
from minidynamo.tracer.breaks import Break
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Constant,
    Dict,
    Sequence,
    Tensor,
    Variable,
    new_dict,
    new_list,
    new_tuple,
)

Structure = Any
"""Of nested containers: `Tensor`, an int, or a class with the keys and structures of its items."""


@model(torch.cond)
def trace_cond(
    trace: Trace,
    pred: Variable,
    true_fn: Variable,
    false_fn: Variable,
    operands: Variable | None = None,
) -> Variable:
    pred, operands = reading.read(trace, pred), operands or new_tuple(())
    with blamed_on(Break.CONTROL_FLOW, "torch.cond()"):
        args = _arguments(trace, operands)
    if numbers.is_number(pred):
        return calls.call(trace, true_fn if data.to_python(trace, pred) else false_fn, args)
    with blamed_on(Break.CONTROL_FLOW, "torch.cond()"):
        if pred.cls is bool:
            raise refuse("its predicate is a bool from item(), and not the tensor itself")
        if not isinstance(pred, Tensor) or pred.fake.numel() != 1:
            raise refuse("its predicate is not a tensor with one element")
        _only_tensors(trace, operands)
        first, second = SubgraphBuilder(trace.graph), SubgraphBuilder(trace.graph)
        structure, if_true = _trace_part(first, true_fn, args)
        _share_inputs(first, second)
        other_structure, if_false = _trace_part(second, false_fn, args)
        if structure != other_structure or not _are_alike(if_true, if_false):
            raise refuse("its branches differ in the shapes, strides or dtypes of their results")
        parts = {"if_true": (first, if_true), "if_false": (second, if_false)}
        results = _record(trace, control_flow_ops.cond, parts, pred, [])
    return _unflatten(structure, iter(results))


@model(torch.while_loop)
def trace_while_loop(
    trace: Trace, cond_fn: Variable, body_fn: Variable, carried_inputs: Variable
) -> Variable:
    with blamed_on(Break.CONTROL_FLOW, "torch.while_loop()"):
        _arguments(trace, carried_inputs)
        given, carried = _only_tensors(trace, carried_inputs)

        def arguments_in(part: SubgraphBuilder) -> list[Variable]:
            own = (part.parameter("carried", x.fake, x.fake.requires_grad) for x in carried)
            return _arguments(trace, _unflatten(given, own))

        test, body = SubgraphBuilder(trace.graph), SubgraphBuilder(trace.graph)
        kind, answer = _trace_part(test, cond_fn, arguments_in(test), may_alias=True)
        if kind is not Tensor or answer[0].fake.dim() or answer[0].fake.dtype is not torch.bool:
            raise refuse("its condition is not a tensor with one bool and no dimensions")
        arguments = arguments_in(body)
        _share_inputs(test, body)
        structure, updated = _trace_part(body, body_fn, arguments)
        if not _are_alike(carried, updated):
            raise refuse("its body changes the shapes, strides or dtypes of what it carries")
        parts = {"loop_condition": (test, answer), "loop_body": (body, updated)}
        results = _record(trace, control_flow_ops.while_loop, parts, None, carried)
    return _unflatten(structure, iter(results))


def _trace_part(
    part: SubgraphBuilder, function: Variable, args: list[Variable], may_alias: bool = False
) -> tuple[Structure, list[Tensor]]:
    results: list[Tensor] = []
    part.trace.torch_state.guard_entry()
    structure = _flatten(part.trace, speculate(part, function, args), results)
    for each in results:
        part.node_of(each)
    fakes = part.given() + ([] if may_alias else [each.fake for each in results])
    if len({each.fake_storage for each in fakes}) < len(fakes):
        raise refuse("two of the tensors that a function takes or returns share memory")
    if part.graph.find_nodes(op="call_function", target=register_hook):
        raise refuse("a function registers a hook")
    return structure, results


def _share_inputs(source: SubgraphBuilder, target: SubgraphBuilder) -> None:
    for node in source.lifted:
        target.lift(node)


def _are_alike(first: list[Tensor], second: list[Tensor]) -> bool:
    def kind_of(tensor: Tensor) -> Any:
        x = tensor.fake.metadata
        return x.rank, x.dtype, x.device, x.size, x.stride

    is_dense = all(each.fake.metadata.is_dense() for each in first)
    return is_dense and [*map(kind_of, first)] == [*map(kind_of, second)]


def _record(
    trace: Trace,
    op: Any,
    parts: dict[str, tuple[SubgraphBuilder, list[Tensor]]],
    pred: Tensor | None,
    carried: list[Tensor],
) -> list[Tensor]:
    graph, ((first, _), (second, like)) = trace.graph, parts.values()
    _lift_symbols(second)
    _share_inputs(second, first)
    inputs = [each.fake for each in carried] + second.given()[len(carried) :]
    results = _fake_results(trace, like, inputs, first.is_random or second.is_random)
    subgraphs = []
    for name, (part, outputs) in parts.items():
        subgraphs.append(part.install_unless_refused(name, [*map(part.node_of, outputs)]))
        part.pass_on_effects()
    own: Node | tuple[Node, ...] = graph.node_of(pred) if pred else (*map(graph.node_of, carried),)
    fakes = tuple(each.fake for each in results)
    node = graph.add("call_function", op, (*subgraphs, own, tuple(second.lifted)), {}, fakes)
    take_results(trace, node, results)
    trace.note_progress()
    if trace.symbols:
        numbers.collect_guards(trace)
    return results


def _lift_symbols(part: SubgraphBuilder) -> None:
    """A subgraph that is compiled by itself cannot work out `s0` from a size of `2 * s0`."""
    values = [node.meta["example_value"] for node in part.graph.find_nodes(op="placeholder")]
    for each in (fake.metadata for fake in part.given()):
        values += (*each.size, *each.stride, each.offset)
    symbolic = (x for x in values if not isinstance(x, FakeTensor) and hint_of(x) is not x)
    for name in sorted({symbol.name for x in symbolic for symbol in expression_of(x).symbols()}):
        if name not in part.trace.symbols:
            raise refuse("a function uses a number that was read from a tensor")
        part.node_of_number(part.trace.symbols[name].symbolic)


def _fake_results(trace: Trace, like: list[Tensor], inputs: Any, is_random: bool) -> list[Tensor]:
    state, mode = trace.torch_state, trace.fake_mode
    if state.inference_modes:
        raise refuse("it is inside inference_mode()")
    if control_flow_ops.needs_gradients(inputs):
        state.guard_autograd()
        if is_random:
            raise refuse("it draws random numbers, and its backward pass would draw others")
    with mode:
        fakes = [FakeTensor(mode, each.fake.metadata.compacted(), Storage()) for each in like]
        fakes = operators.tensors_in(control_flow_ops.with_history(fakes, inputs, None))
    return [Tensor(torch.Tensor, each) for each in fakes]


# Nested containers of tensors (PyTorch: pytrees)


def _arguments(trace: Trace, value: Variable) -> list[Variable]:
    if not isinstance(sequence := reading.read(trace, value), Sequence):
        raise refuse("its operands are not in a tuple or a list")
    return list(sequences.items_of(trace, sequence))


def _only_tensors(trace: Trace, value: Variable) -> tuple[Structure, list[Tensor]]:
    found: list[Tensor] = []
    return _flatten(trace, value, found, allows_ints=False), found


def _flatten(
    trace: Trace, value: Variable, found: list[Tensor], allows_ints: bool = True
) -> Structure:
    match value := reading.read(trace, value):
        case Tensor():
            found.append(value)
            return Tensor
        case Constant() if value.cls is int and allows_ints:
            return value.real
        case Sequence() if value.cls in (tuple, list) or hasattr(value.cls, "_fields"):
            items = dict(enumerate(sequences.items_of(trace, value)))
        case Dict() if value.cls is dict:
            pairs = mappings.entries_of(trace, value).values()
            items = {data.to_python(trace, key): item for key, item in pairs}
        case _:
            raise refuse(f"a {value.cls.__name__} is passed where it takes only tensors")
    return value.cls, [(key, _flatten(trace, x, found, allows_ints)) for key, x in items.items()]


def _unflatten(structure: Structure, tensors: Iterator[Tensor]) -> Variable:
    if not isinstance(structure, tuple):
        return next(tensors) if structure is Tensor else Constant(structure)
    cls, items = structure[0], {key: _unflatten(each, tensors) for key, each in structure[1]}
    if cls is dict:
        return new_dict(items)
    return new_list(items.values()) if cls is list else new_tuple(items.values(), cls)
