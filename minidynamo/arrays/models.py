"""What is loaded when the tracer first meets NumPy: the entries in the tables of the core."""

from typing import Any

import numpy
from torch.fx import Node

from minidynamo.arrays import functions, recording
from minidynamo.arrays.reading import check_constant, read_array, read_number
from minidynamo.arrays.repeated_warnings import already_shown
from minidynamo.arrays.user_lines import forward_of
from minidynamo.arrays.variable import FLAGS, Array
from minidynamo.backends import GRAPH_COMPILERS, Function, GraphCompiler
from minidynamo.tracer import operators
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.kinds import KINDS, Kind
from minidynamo.tracer.models.numeric import register_immutable
from minidynamo.tracer.registry import methods, model, model_of_each, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Iterator, Object, Variable


def refuse_method(real: Any) -> Unsupported:
    return Unsupported(Break.TENSOR_DATA, f"ndarray.{real.__name__}() needs the real array")


def refuse_function(real: Any) -> Unsupported:
    return Unsupported(Break.ARRAY_OP, f"{real.__module__}.{real.__qualname__}() is not recorded")


KINDS[numpy.ndarray] = Kind(read_array, unknown_call=refuse_method)
KINDS[numpy.generic] = Kind()
KINDS[numpy.bool] = KINDS[numpy.dtype] = KINDS[numpy.ufunc] = Kind(check=check_constant)
KINDS[numpy.number] = Kind(read_number, check_constant)
KINDS[numpy.iinfo] = KINDS[numpy.finfo] = Kind(check=check_constant, has_fixed_attributes=True)
KINDS[type(numpy.sum)] = Kind(check=check_constant, unknown_call=refuse_function)


@model_of_each(*(listed.function for listed in functions.LISTED.values()))
def record(function: Any, trace: Trace, /, *args: Variable, **kwargs: Variable) -> Variable:
    return recording.record(trace, functions.LISTED[id(function)], list(args), kwargs)


register_immutable(numpy.generic, *functions.SCALAR_TYPES)
pure(numpy.dtype, numpy.promote_types, numpy.can_cast, numpy.issubdtype, numpy.broadcast_shapes)
pure(numpy.finfo, numpy.iinfo, *methods(numpy.dtype, "__str__ __repr__ newbyteorder"))


@model(numpy.ndarray.__len__)
def length(trace: Trace, array: Array, /) -> int:
    if not array.fake.ndim:
        raise Unsupported(Break.RAISES, "an array without dimensions has no length")
    return array.fake.shape[0]


@model(numpy.ndarray.__iter__)
def iterate(trace: Trace, array: Array, /) -> Variable:
    rows = (operators.get_item(trace, array, Constant(at)) for at in range(length(trace, array)))
    return Iterator(type(iter(numpy.empty(0))), rows)


@model(type(numpy.empty(0).flags).__getitem__)
def get_flag(trace: Trace, flags: Object, key: str, /) -> Variable | None:
    if flags.source or key not in FLAGS:
        raise Unsupported(Break.ARRAY_OP, f"flags[{key!r}] is not known while tracing")
    return flags.fields[FLAGS[key]]


def compile_graph(*args: Any, **kwargs: Any) -> Function:
    from minidynamo.arrays.kernels.compiler import compile_arrays  # backend="eager" needs none.

    return compile_arrays(*args, **kwargs)


def savings(nodes: list[Node], constants: dict[str, Any]) -> dict[Node, float]:
    from minidynamo.arrays.kernels.compiler import expected_savings

    return expected_savings(nodes, constants)


GRAPH_COMPILERS["NumPy"] = GraphCompiler(
    recording.is_array_node, compile_graph, forward_of, already_shown, savings
)
