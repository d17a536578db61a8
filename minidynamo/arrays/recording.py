"""Recording a NumPy call (Dynamo: `NumpyVariable`, which records a translation to torch).

A probe of real NumPy gives the metadata of the result, and the call becomes a node as it is.
"""

import operator
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch.fx import Node

from minidynamo.arrays import functions, moving_views, temporaries, variable
from minidynamo.arrays.effects import ArrayEffects
from minidynamo.arrays.error_modes import set_error_mode
from minidynamo.arrays.fake_array import FakeArray, PrivateStorage, refusal
from minidynamo.arrays.functions import Listed
from minidynamo.arrays.probes import Operand, Result, map_plain, probe
from minidynamo.arrays.user_lines import Caller
from minidynamo.cpython.generated import identifier
from minidynamo.tensors import (
    Effects,
    FakeTensor,
    NeedsData,
    Storage,
    hint_of,
    specialize,
    storage_of,
)
from minidynamo.tensors.fake_tensor import Metadata
from minidynamo.tensors.operators import values_in
from minidynamo.tracer import data, numbers, reading, sequences, tensor_ops
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Computed, Constant, List, Number, Sequence, Tensor, Variable

POWERS = (operator.pow, operator.ipow, pow, numpy.power)
SUBSCRIPTS = (operator.getitem, operator.setitem)
MOST_OUTSIDE_ITEMS = 256


def is_array_node(node: Node) -> bool:
    """Whether a node is NumPy's and not torch's. A call has `meta["written"]`, the storages that
    it writes, and `meta["may_raise"]` if it can fail."""
    is_array = isinstance(node.meta.get("example_value"), FakeArray)
    return is_array or "written" in node.meta or node.target is set_error_mode


class ProbeArguments:
    """Converts the arguments of one call, for the probe and then for the node."""

    def __init__(self, trace: Trace, listed: Listed) -> None:
        self.trace, self.listed = trace, listed
        self.operands: dict[Computed, Operand] = {}
        self.numbers: list[Any] = []
        self.outside_items = 0
        self.moves_by: tuple[str, ...] = ()

    def convert(self, args: list[Variable], kwargs: dict[str, Variable]) -> tuple[Any, Any]:
        if self.listed.function in SUBSCRIPTS and moving_views.are_wanted(self.trace):
            if (key := moving_views.key_of(self.trace, *args[:2])) is not None:
                self.moves_by = (repr((args[0].fake.strides, key)),)  # type: ignore[attr-defined]
                return (self.data(args[0]), key, *map(self.data, args[2:])), {}
        places = range(self.listed.skips_first, self.listed.data_count)
        positional = [
            self.data(value) if at in places else self.constant(value)
            for at, value in enumerate(args)
        ]
        if self.listed.function in SUBSCRIPTS:
            positional[1] = map_plain(self.fixed, positional[1])  # It says where a view begins.
        return tuple(positional), {
            name: self.data(value) if name in functions.DATA_KEYWORDS else self.constant(value)
            for name, value in kwargs.items()
        }

    def data(self, value: Variable) -> Any:
        match reading.read(self.trace, value):
            case variable.Array(fake=fake) as array:
                return self.operands.setdefault(array, Operand(len(self.operands), fake))
            case Tensor(fake=fake) as tensor:
                operand = Operand(len(self.operands), self.layout(fake), True, fake.requires_grad)
                return self.operands.setdefault(tensor, operand)
            case Number(symbolic=symbolic) as number if number.cls is not bool:
                # A larger int would become an array of objects.
                if number.cls is float or -(2**63) <= symbolic < 2**63:
                    self.numbers.append(symbolic)
                    return symbolic
            case Sequence() as sequence if sequence.cls in (list, tuple):
                items = map(self.data, self.items(sequence))
                return list(items) if isinstance(sequence, List) else tuple(items)
        return self.constant(value)

    def items(self, sequence: Sequence) -> list[Variable]:
        """Each item from outside needs a guard, which costs more than NumPy's reading it does."""
        items = sequences.items_of(self.trace, sequence)
        self.outside_items += len(items) if sequence.source else 0
        if self.outside_items > MOST_OUTSIDE_ITEMS and not self.trace.options.fullgraph:
            raise refuse(
                self.listed, "it is given long lists, which are quicker to convert uncompiled"
            )
        return items

    def constant(self, value: Variable) -> Any:
        value = reading.read(self.trace, value)
        if issubclass(value.cls, numpy.ndarray) and not isinstance(value, variable.Array):
            reason = refusal(value.real)
            raise Unsupported(Break.TENSOR_KIND, f"an array is not traced, because {reason}")
        return map_plain(self.plain, data.to_python(self.trace, value))

    def plain(self, real: Any) -> Any:
        is_numpys = (
            isinstance(real, numpy.dtype | numpy.ufunc) or type(real) in functions.SCALAR_TYPES
        )
        is_dtype = type(real) is type and real.__module__ in ("numpy", "builtins")
        if is_numpys or is_dtype or tensor_ops.is_printable(real):
            return real
        raise refuse(self.listed, f"it is given a {type(real).__name__}")

    def fixed(self, item: Any) -> Any:
        self.numbers = [each for each in self.numbers if each is not item]
        return specialize(item)

    def layout(self, tensor: FakeTensor) -> FakeArray:
        """The array that `Tensor.numpy()` would give."""
        metadata = tensor.metadata.map(specialize)
        try:
            dtype = torch.empty(0, dtype=metadata.dtype, device=metadata.device).numpy().dtype
        except TypeError as error:
            raise refuse(self.listed, str(error), is_users_exception=True) from None
        storage, start = storage_of(tensor), 0
        if storage in self.trace.graph.borrowed:
            start = ArrayEffects.of(self.trace).starts[storage]
            storage = self.trace.graph.borrowed[storage]
        strides = tuple(stride * dtype.itemsize for stride in metadata.stride)
        offset = start + metadata.offset * dtype.itemsize
        return FakeArray(dtype, metadata.size, strides, storage, offset)

    def node(self, item: Any) -> Any:
        graph = self.trace.graph
        if isinstance(item, Operand):
            return graph.node_of(list(self.operands)[item.number])
        if hint_of(item) is not item:
            return graph.node_of_number(item)
        return item if tensor_ops.is_printable(item) else self.node_of_constant(item)

    def node_of_constant(self, real: Any) -> Node:
        """For a dtype, a NumPy scalar or a ufunc, which FX cannot print."""
        graph = self.trace.graph
        label = getattr(real, "__name__", None) or str(getattr(real, "dtype", real))
        name = f"{identifier(label)}_{len(graph.submodules)}"
        graph.submodules[name] = real
        example = FakeArray.of(real, Storage()) if isinstance(real, numpy.generic) else real
        node = graph.annotate(graph.graph.get_attr(name), example)
        node.meta["written"] = frozenset()
        return node


def refuse(listed: Listed, reason: str, is_users_exception: bool = False) -> Unsupported:
    reason = f"{tensor_ops.name_of(listed.function)}: {reason}"
    return Unsupported(Break.ARRAY_OP, reason, is_users_exception=is_users_exception)


def record(
    trace: Trace, listed: Listed, args: list[Variable], kwargs: dict[str, Variable]
) -> Variable:
    trace.graph.refuse_if_full()
    arguments = ProbeArguments(trace, listed)
    fake_args, fake_kwargs = arguments.convert(args, kwargs)
    numbers.collect_guards(trace)
    operands = list(arguments.operands.values())
    plain_args, plain_kwargs = map_plain(hint_of, (fake_args, fake_kwargs))
    answer = run_probe(listed, plain_args, plain_kwargs, operands)
    if listed.is_question:
        return data.from_python(answer)
    if isinstance(answer, Result):
        function, layout = listed.function, answer.layout
        place = temporaries.overwritten(trace, function, plain_args, arguments.operands, layout)
        if place is not None:  # Writing to a copy is safe, even if someone does hold the array.
            copy = record(trace, functions.LISTED[id(numpy.copy)], [args[place]], {})
            update = functions.syntax(functions.IN_PLACE[function])
            return record(trace, update, [copy, args[1 - place]], {})
    if arguments.moves_by and answer is None and moving_views.gives_view(*plain_args[:2]):
        view = record(trace, functions.syntax(operator.getitem), args[:2], {})
        return record(trace, listed, [view, Constant(...), args[2]], {})  # A kernel can do that.
    is_scalar = isinstance(answer, Result) and answer.layout.is_scalar
    has_float = any(type(hint_of(each)) is float for each in arguments.numbers)
    may_count_turns = arguments.numbers and trace.options.is_resumed
    if is_scalar and not (operands or has_float or may_count_turns):  # As in `np.prod(x.shape)`.
        return data.fold(trace, listed.function, args, kwargs)
    if trace.graph.parent or trace.torch_state.inference_modes:
        raise refuse(listed, "NumPy is not recorded in a subgraph or inference_mode()")

    written = functions.written_arguments(listed, fake_args, fake_kwargs)
    storages = frozenset(each.layout.storage for each in written if isinstance(each, Operand))
    may_raise = can_fail(arguments, fake_args, fake_kwargs, answer, written)
    trace.torch_state.bring_graph_up_to_date()
    kind = "call_method" if listed.method else "call_function"
    node_args, node_kwargs = map_plain(arguments.node, (fake_args, fake_kwargs))
    node = trace.graph.add(kind, listed.method or listed.function, node_args, node_kwargs, None)
    node.meta.update(written=storages, may_raise=may_raise, caller=caller_of(trace))
    effects = ArrayEffects.of(trace)
    effects.note_call(listed.function, Effects(storages, may_raise=may_raise))
    if storages and trace.graph.written_inputs:
        node.meta["at_most_warns"] = not effects.floating_point_may_raise()

    read = operands[1:] if listed.function in SUBSCRIPTS else operands
    if any(each.layout.ndim for each in read) or not (is_scalar or answer is None):
        trace.note_progress()
    else:
        effects.note_scalar_op()

    result = wrap_result(trace, answer, node, arguments)
    inputs = [reading.read(trace, each) for each in (*args, *kwargs.values())]
    if is_scalar and all(map(is_known_number, inputs)):
        assert isinstance(result, variable.Array)
        result.recipe = (listed.function, args, kwargs)
    return result


def caller_of(trace: Trace) -> tuple[Caller, int]:
    """Whom NumPy would warn, and at which line. A polyfill is C, which has no frame."""
    frame = next(x for x in reversed(trace.frames) if not isinstance(x.globals_of, Constant))
    filename, line, _ = frame.location
    function: Any = frame.globals_of
    return Caller.of(filename, function.real.__globals__), line


def is_known_number(value: Variable) -> bool:
    if isinstance(value, variable.Array):
        return value.is_known
    return isinstance(value, Constant | Number)


def run_probe(listed: Listed, args: Any, kwargs: Any, operands: list[Operand]) -> Any:
    if reason := functions.why_unrecorded(listed.function, args, kwargs):
        raise refuse(listed, reason)
    indices = operands_in(args[1]) if listed.function is operator.getitem else []
    if any(index.layout.dtype.kind == "b" for index in indices):
        raise Unsupported(Break.TENSOR_DATA, "the shape of what a mask selects depends on data")
    try:
        answer = probe(listed.function, args, kwargs, operands)
    except NeedsData as error:
        raise refuse(listed, str(error)) from None
    except Exception as error:
        # Never the user's exception: run for real, the call raises its own, or proves us wrong.
        reason = f"it raised {type(error).__name__} on scratch arrays: {error}"
        raise refuse(listed, reason, is_users_exception=True) from None
    if indices and isinstance(answer, Result) and answer.base is not None:
        raise Unsupported(Break.TENSOR_DATA, "where a view begins depends on data")
    return answer


def operands_in(structure: Any) -> list[Operand]:
    return [each for each in values_in(structure) if isinstance(each, Operand)]


def can_fail(
    arguments: ProbeArguments, args: Any, kwargs: Any, answer: Any, written: list[Any]
) -> bool:
    """Whether other data could make the call raise, floating-point errors aside."""
    function = arguments.listed.function
    if function is numpy.ufunc.outer and args[0] not in POWERS and not arguments.numbers:
        return False
    if arguments.listed.may_raise:
        return True
    if function is numpy.linalg.norm:  # Some norms of a matrix need its singular values.
        return kwargs.get("ord", (*args, None)[1]) in (2, -2, "nuc")
    if function in SUBSCRIPTS:
        # Only a mask that is assigned one value has nothing to get wrong.
        is_one_value = not any(each.layout.ndim for each in operands_in(args[2:]))
        is_one_value = is_one_value and not isinstance(args[-1], list | tuple)
        if any(x.layout.dtype.kind != "b" or not is_one_value for x in operands_in(args[1])):
            return True
    layouts = [each.layout for each in (answer, *written) if isinstance(each, Result | Operand)]
    inputs = [each.layout for each in arguments.operands.values()]
    integers = {each.dtype for each in (*layouts, *inputs) if each.dtype.kind in "iu"}
    if any(each.dtype in integers for each in layouts):
        if function in POWERS and type(args[1]) is not int:
            return True  # The exponent may be negative.
        # A scalar that is stored in an integer may not fit, or be NaN.
        scalars = [each.dtype for each in inputs if each.is_scalar]
        scalars += [numpy.dtype(type(hint_of(each))) for each in arguments.numbers]
        return any(not numpy.can_cast(dtype, layouts[0].dtype) for dtype in scalars)
    return bool(arguments.numbers and integers - {numpy.dtype(int)})


def wrap_result(trace: Trace, answer: Any, node: Node, arguments: ProbeArguments) -> Variable:
    is_part = "written" not in node.meta  # Of a tuple, whose parts may share their memory.
    node.meta.setdefault("written", frozenset())
    if answer is None or isinstance(answer, tuple | list):
        made = tensor_ops.wrap_results(trace, answer, node, wrap_result, arguments)
        parts = tuple(part.meta["example_value"] for part in node.users)
        node.meta["example_value"] = None if answer is None else parts
        return made
    if not isinstance(answer, Result):
        reason = f"{node.name} gives a Python {type(answer).__name__}, which depends on data"
        raise Unsupported(Break.TENSOR_DATA, reason)

    storage = Storage() if is_part or answer.is_tensor else PrivateStorage()
    layout = replace(answer.layout, storage=storage)
    if answer.base is not None:
        value, base = list(arguments.operands.items())[answer.base]
        offset = base.layout.offset + layout.offset
        moves_by = base.layout.moves_by + arguments.moves_by
        layout = replace(layout, storage=base.layout.storage, offset=offset, moves_by=moves_by)
    if not answer.is_base_itself:
        value = new_tensor(trace, layout) if answer.is_tensor else variable.Array(layout)
    value.node, node.meta["example_value"] = node, value.fake
    return value


def new_tensor(trace: Trace, layout: FakeArray) -> Tensor:
    """torch gives each tensor that it makes from an array a storage of its own."""
    if layout.moves_by:
        raise Unsupported(Break.CHANGING_VALUE, "a tensor is made of a view whose place changes")
    trace.torch_state.guard_entry()
    dtype = torch.from_numpy(numpy.empty(0, layout.dtype)).dtype
    strides = tuple(stride // layout.itemsize for stride in layout.strides)
    fake = trace.fake_mode.make_input(
        Metadata(layout.shape, strides, 0, dtype, torch.device("cpu"))
    )
    trace.graph.borrowed[storage_of(fake)] = layout.storage
    ArrayEffects.of(trace).starts[storage_of(fake)] = layout.offset
    return Tensor(torch.Tensor, fake)
