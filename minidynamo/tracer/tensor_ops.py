"""Recording an operation on tensors (Dynamo: `wrap_fx_proxy`).

The op runs on fake tensors, which gives the metadata of its result, and becomes a node.
"""

import contextlib
import enum
import operator
from numbers import Real
from typing import Any

import torch
from torch.fx import Node

from minidynamo.tensors import Effects, FakeTensor, NeedsData, hint_of, operators
from minidynamo.tensors.effects import NO_EFFECTS
from minidynamo.tracer import data, numbers, objects, patches, reading, sequences, tensor_inputs
from minidynamo.tracer import torch_callables as callables
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.effects import note_tensor_op
from minidynamo.tracer.kinds import SCALARS, PluginVariable, is_from_a_tensor
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    NONE,
    Constant,
    List,
    Number,
    Object,
    Sequence,
    Tensor,
    Variable,
    new_list,
    new_tuple,
)

# The types whose values FX can write into the source of a graph.
PRINTABLE = (int, float, bool, complex, str, type(None), type(...), range)
TORCH_CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
PYTHON_DTYPES = {float: torch.float64, int: torch.int64, bool: torch.bool}
FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
LONGEST_CHAIN_OF_VIEWS = 256


class Arguments:
    """Converts the arguments of one op, to fakes and then to nodes."""

    def __init__(self, trace: Trace, function: Any) -> None:
        self.trace, self.function = trace, function
        self.tensors: dict[int, Tensor] = {}

    def fake(self, value: Variable) -> Any:
        match reading.read(self.trace, value):
            case Tensor() as tensor:
                self.tensors[id(tensor.fake)] = tensor
                return tensor.fake
            case Number(symbolic=symbolic) as number if number.cls is not bool:
                return symbolic
            case Number() as number:
                return data.to_python(self.trace, number)
            case Constant(real=real):
                return self.constant(real)
            case PluginVariable() as scalar if is_from_a_tensor(scalar):
                return SCALARS["operands"](self.trace, scalar, self.tensors.values())
            case PluginVariable() as scalar if issubclass(scalar.cls, Real):
                return self.constant(data.to_python(self.trace, scalar))
            case Sequence() as sequence if sequences.is_plain(self.trace, sequence):
                items = [self.fake(item) for item in sequences.items_of(self.trace, sequence)]
                return items if isinstance(sequence, List) else tuple(items)
            case Object() as part if part.cls is slice:
                ends = (objects.field(self.trace, part, end) for end in data.SLICE_PARTS)
                return slice(*(self.fake(end or NONE) for end in ends))
            case Object(real=torch.Tensor() as real):
                raise tensor_inputs.untraceable(real)
            case other:
                raise self.refuse(other.cls)

    def constant(self, real: Any) -> Any:
        if is_printable(real):
            return real
        if isinstance(real, enum.Enum) and isinstance(real, int | str):
            return real.value
        if isinstance(real, Real) and hasattr(real, "item"):  # Another library's scalar.
            if self.function not in FROM_DATA:  # Those would take its dtype.
                return real.item()
        elif type(real) is type and real in PYTHON_DTYPES:
            return PYTHON_DTYPES[real]
        raise self.refuse(type(real))

    def refuse(self, cls: type) -> Unsupported:
        reason = f"a {cls.__name__} cannot be an argument of {name_of(self.function)} in a graph"
        return Unsupported(Break.TENSOR_OP, reason)

    def nodes(self, fakes: Any) -> Any:
        return torch.fx.node.map_aggregate(fakes, self.node)

    def node(self, fake: Any) -> Any:
        if isinstance(fake, FakeTensor):
            return self.trace.graph.node_of(self.tensors[id(fake)])
        return fake if hint_of(fake) is fake else self.trace.graph.node_of_number(fake)


def is_printable(real: Any) -> bool:
    return type(real) in PRINTABLE or type(real) in TORCH_CONSTANTS


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


def record(
    trace: Trace, function: Any, args: list[Variable], kwargs: dict[str, Variable]
) -> Variable:
    trace.torch_state.guard_entry()
    trace.graph.refuse_if_full()
    arguments = Arguments(trace, function)
    fake_args = tuple(map(arguments.fake, args))
    fake_kwargs = {name: arguments.fake(value) for name, value in kwargs.items()}
    patches.guard_unpatched(trace, function, arguments.tensors.values())
    result, effects = run_on_fakes(trace, function, fake_args, fake_kwargs)
    if callables.is_question(function):
        return data.from_python(result)
    if result is None and not (effects.written or effects.may_raise):
        raise Unsupported(Break.TENSOR_OP, f"{name_of(function)} gives no tensor")
    if effects != NO_EFFECTS or trace.graph.after_each_op:
        note_tensor_op(trace, function, effects)

    trace.note_progress()
    if trace.torch_state.at_entry:
        trace.torch_state.bring_graph_up_to_date()
    method = callables.method_name(function)
    kind, target = ("call_method", method) if method else ("call_function", function)
    node_args, node_kwargs = arguments.nodes((fake_args, fake_kwargs))
    node = trace.graph.add(kind, target, node_args, node_kwargs, result)
    node.meta["effects"] = effects
    return wrap_result(trace, result, node, arguments.tensors)


def run_on_fakes(trace: Trace, function: Any, args: Any, kwargs: Any) -> tuple[Any, Effects]:
    name, state = name_of(function), trace.torch_state
    tensors = operators.tensors_in((args, kwargs))
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        state.guard_autograd()
    state.guard_ops({callables.qualified_name(function) or name}, tensors)
    trace.fake_mode.op_names.clear()
    try:
        with state.traced_inference_mode() if state.inference_modes else contextlib.nullcontext():
            result, effects = trace.fake_mode.run(function, args, kwargs)
    except Exception as error:
        raise failure_on_fakes(name, error) from None
    if effects.warned:
        raise Unsupported(Break.TENSOR_OP, f"{name} gives a warning")
    state.guard_ops(trace.fake_mode.op_names, tensors + operators.tensors_in(result))
    if trace.symbols:
        numbers.collect_guards(trace)
    return result, effects


def failure_on_fakes(name: str, error: Exception) -> Unsupported:
    """Never the user's exception: run for real, the op raises its own, or proves us wrong."""
    name = "indexing" if name in ("getitem", "setitem") else name
    if isinstance(error, NeedsData):
        return Unsupported(Break.TENSOR_DATA, f"{name} needs real tensors: {error}")
    reason = f"{name} raised {type(error).__name__} on fake tensors: {error}"
    is_eagers_too = type(error) in (RuntimeError, IndexError, ValueError, TypeError)
    return Unsupported(Break.TENSOR_OP, reason, is_users_exception=is_eagers_too)


def wrap_result(trace: Trace, result: Any, node: Node, arguments: dict[int, Tensor]) -> Variable:
    if not isinstance(result, FakeTensor):
        return wrap_results(trace, result, node, wrap_result, arguments)
    if result.device.type == "meta":
        raise Unsupported(Break.TENSOR_KIND, "a tensor on the meta device is not traced")
    if tensor := arguments.get(id(result)):  # As in eager, it is the same object.
        if tensor.node and tensor.node.graph is node.graph:
            tensor.node = node
        return tensor
    fakes = [each.fake for each in arguments.values()]
    if parents := [each for each in fakes if each.fake_storage is result.fake_storage]:
        count_view(trace, result, parents)
    tensor = Tensor(torch.Tensor, result)
    tensor.node = node
    return tensor


def wrap_results(trace: Trace, result: Any, node: Node, wrap: Any, arguments: Any) -> Variable:
    """No result, or several in a list or tuple. `wrap` is `wrap_result`, or a plug-in's."""
    if result is None:
        return NONE
    if not isinstance(result, tuple | list):
        raise Unsupported(Break.TENSOR_OP, f"{node.name} gives a {type(result).__name__}")
    items = []
    for index, item in enumerate(result):
        part = trace.graph.add("call_function", operator.getitem, (node, index), {}, item)
        items.append(wrap(trace, item, part, arguments))
    if isinstance(result, list):
        return new_list(items)
    made = new_tuple(items, type(result))
    if hasattr(result, "n_fields"):  # One of torch.return_types.
        made.fields = dict(zip(made.cls.__match_args__, items, strict=True))  # type: ignore[attr-defined]
    return made


def count_view(trace: Trace, view: FakeTensor, parents: list[FakeTensor]) -> None:
    """For each view of a fake, torch copies the recipes of all the views that led to it."""
    view.view_depth = max(each.view_depth for each in parents) + 1
    if view.view_depth > LONGEST_CHAIN_OF_VIEWS and not trace.options.fullgraph:
        reason = f"more than {LONGEST_CHAIN_OF_VIEWS} views are taken, each from the last"
        raise Unsupported(Break.LIMIT, reason)
