"""Tracing `torch.cond` and `torch.while_loop` (Dynamo: `CondHigherOrderVariable`).

Each has two functions, which become two subgraphs with the same inputs. Torch has rules for these
functions. Where one is broken, the graph breaks, and the real call raises its own error.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import map_arg

from minidynamo.autograd import control_flow_ops
from minidynamo.autograd.callbacks import register_hook
from minidynamo.autograd.subgraphs import SubgraphBuilder, add_op, blamed_on, refuse, speculate
from minidynamo.tensors import FakeTensor, expression_of, hint_of
from minidynamo.tensors.operators import values_in
from minidynamo.tracer import calls, data, mappings, numbers, reading, sequences
from minidynamo.tracer.breaks import Break
from minidynamo.tracer.registry import model
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Dict, Sequence, Tensor, Variable, new_tuple

Tree = Any
"""A `Tensor` or an int, or real tuples, lists and dicts of trees (PyTorch: a pytree)."""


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
        _tree_of(trace, operands, also=())
        first, second = SubgraphBuilder(trace.graph), SubgraphBuilder(trace.graph)
        if_true = _trace_part(first, true_fn, args)
        _share_inputs(first, second)
        if_false = _trace_part(second, false_fn, args)
        if _outline(if_true) != _outline(if_false) or not _are_alike(if_true, if_false):
            raise refuse("its branches differ in the shapes, strides or dtypes of their results")
        parts = {"if_true": (first, if_true), "if_false": (second, if_false)}
        return _record(trace, control_flow_ops.cond, parts, trace.graph.node_of(pred))


@model(torch.while_loop)
def trace_while_loop(
    trace: Trace, cond_fn: Variable, body_fn: Variable, carried_inputs: Variable
) -> Variable:
    with blamed_on(Break.CONTROL_FLOW, "torch.while_loop()"):
        _arguments(trace, carried_inputs)
        given = _tree_of(trace, carried_inputs, also=(NamedTuple,))

        def arguments_in(part: SubgraphBuilder) -> list[Variable]:
            own = (
                part.parameter("carried", x.fake, x.fake.requires_grad) for x in values_in(given)
            )
            return _arguments(trace, _filled(given, own))

        test, body = SubgraphBuilder(trace.graph), SubgraphBuilder(trace.graph)
        answer = _trace_part(test, cond_fn, arguments_in(test), may_alias=True)
        if type(answer) is not Tensor or answer.fake.dim() or answer.fake.dtype is not torch.bool:
            raise refuse("its condition is not a tensor with one bool and no dimensions")
        arguments = arguments_in(body)
        _share_inputs(test, body)
        updated = _trace_part(body, body_fn, arguments)
        if not _are_alike(given, updated):
            raise refuse("its body changes the shapes, strides or dtypes of what it carries")
        parts = {"loop_condition": (test, answer), "loop_body": (body, updated)}
        carried = tuple(map(trace.graph.node_of, values_in(given)))
        return _record(trace, control_flow_ops.while_loop, parts, carried)


def _trace_part(
    part: SubgraphBuilder, function: Variable, args: list[Variable], may_alias: bool = False
) -> Tree:
    part.trace.torch_state.guard_entry()
    tree = _tree_of(part.trace, speculate(part, function, args))
    results = _tensors_in(tree)
    for each in results:
        part.node_of(each)
    fakes = part.given() + ([] if may_alias else [each.fake for each in results])
    if len({each.fake_storage for each in fakes}) < len(fakes):
        raise refuse("two of the tensors that a function takes or returns share memory")
    if part.graph.find_nodes(op="call_function", target=register_hook):
        raise refuse("a function registers a hook")
    return tree


def _share_inputs(source: SubgraphBuilder, target: SubgraphBuilder) -> None:
    for node in source.lifted:
        target.lift(node)


def _are_alike(first: Tree, second: Tree) -> bool:
    def layouts_in(tree: Tree) -> list[Any]:
        layouts = (each.fake.metadata for each in _tensors_in(tree))
        return [(x.rank, x.dtype, x.device, x.size, x.stride) for x in layouts]

    is_dense = all(each.fake.metadata.is_dense() for each in _tensors_in(first))
    return is_dense and layouts_in(first) == layouts_in(second)


def _record(trace: Trace, op: Any, parts: dict[str, tuple[Any, Tree]], own: Any) -> Variable:
    """`own` has the node of the predicate, or those of what is carried."""
    (first, _), (second, tree) = parts.values()
    if trace.torch_state.inference_modes:
        raise refuse("it is inside inference_mode()")
    _lift_symbols(second)
    _share_inputs(second, first)
    subgraphs = []
    for name, (part, outputs) in parts.items():
        subgraphs.append(part.install_unless_refused(name, _tensors_in(outputs)))
        part.pass_on_effects()
    modules = [trace.graph.submodules[node.target] for node in subgraphs]
    given = (own, tuple(second.lifted))
    examples: Any = map_arg(given, lambda node: node.meta["example_value"])
    fakes = trace.fake_mode.call(op, (*modules, *examples), {})
    if any(each.requires_grad for each in fakes):
        trace.torch_state.guard_autograd()
        if first.is_random or second.is_random:
            raise refuse("it draws random numbers, and its backward pass would draw others")
    results = [Tensor(torch.Tensor, each) for each in fakes]
    add_op(trace, op, (*subgraphs, *given), {}, results)
    if trace.symbols:
        numbers.collect_guards(trace)
    return _filled(tree, iter(results))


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


# Nested containers of tensors


def _arguments(trace: Trace, value: Variable) -> list[Variable]:
    if not isinstance(sequence := reading.read(trace, value), Sequence):
        raise refuse("its operands are not in a tuple or a list")
    return list(sequences.items_of(trace, sequence))


def _tree_of(trace: Trace, value: Variable, also: tuple[Any, ...] = (int, NamedTuple)) -> Tree:
    """Tensors, tuples, lists and dicts are allowed everywhere, and here those in `also` too."""
    value = reading.read(trace, value)
    is_named = NamedTuple in also and hasattr(value.cls, "_fields")
    match value:
        case Tensor():
            return value
        case Constant() if value.cls is int and int in also:
            return value.real
        case Sequence() if value.cls in (tuple, list) or is_named:
            items = [_tree_of(trace, each, also) for each in sequences.items_of(trace, value)]
            return items if value.cls is list else tuple.__new__(value.cls, items)
        case Dict() if value.cls is dict:
            pairs = mappings.entries_of(trace, value).values()
            return {data.to_python(trace, key): _tree_of(trace, x, also) for key, x in pairs}
    raise refuse(f"it takes only tensors where there is a {value.cls.__name__}")


def _tensors_in(tree: Tree) -> list[Tensor]:
    return [each for each in values_in(tree) if isinstance(each, Tensor)]


def _outline(tree: Tree) -> Any:
    """All but its tensors. The order of keys counts."""
    if isinstance(tree, int | Tensor):
        return tree if isinstance(tree, int) else None
    pairs = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return type(tree), [(key, _outline(each)) for key, each in pairs]


def _filled(tree: Tree, tensors: Iterator[Tensor]) -> Variable:
    """The same containers, with other tensors."""
    if isinstance(tree, int | Tensor):
        return Constant(tree) if isinstance(tree, int) else next(tensors)
    if isinstance(tree, dict):
        return data.from_python({key: _filled(each, tensors) for key, each in tree.items()})
    items = [_filled(each, tensors) for each in tree]
    return data.from_python(items) if isinstance(tree, list) else new_tuple(items, type(tree))
