"""What the tracer loads when it first meets NumPy: the kinds of its values, and models of calls.

Most calls are recorded. Lengths, iteration, dtypes and `errstate` are dealt with while tracing.
"""

from typing import Any

import numpy

from minidynamo.arrays import backend, error_modes, functions, reading, recording  # noqa: F401
from minidynamo.arrays.variable import Array
from minidynamo.tensors.global_state import Switch
from minidynamo.tracer import operators
from minidynamo.tracer.breaks import Break, Unsupported, unsupported
from minidynamo.tracer.kinds import KINDS, Kind
from minidynamo.tracer.models.numeric import register_immutable
from minidynamo.tracer.registry import methods, model, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Iterator, Object, Variable, new_object


def refuse_method(real: Any) -> Unsupported:
    return Unsupported(Break.TENSOR_DATA, f"ndarray.{real.__name__}() needs the real array")


def refuse_function(real: Any) -> Unsupported:
    return Unsupported(Break.ARRAY_OP, f"{real.__module__}.{real.__qualname__}() is not recorded")


KINDS[numpy.ndarray] = Kind(reading.read_array, unknown_call=refuse_method)
KINDS[numpy.generic] = Kind()
KINDS[numpy.number] = Kind(reading.read_number, reading.check_text)
KINDS[numpy.bool] = Kind(check=reading.check_text)
KINDS[numpy.dtype] = Kind(check=reading.check_dtype)
KINDS[numpy.iinfo] = Kind(check=reading.check_text, has_fixed_attributes=True)
KINDS[numpy.finfo] = Kind(check=reading.check_identity, has_fixed_attributes=True)
KINDS[numpy.ufunc] = Kind(check=reading.check_identity)
KINDS[type(numpy.sum)] = Kind(check=reading.check_identity, unknown_call=refuse_function)


def register_listed(listed: functions.Listed) -> None:
    @model(listed.function)
    def record(trace: Trace, /, *args: Variable, **kwargs: Variable) -> Variable:
        return recording.record(trace, listed, list(args), kwargs)


for _listed in functions.LISTED.values():
    register_listed(_listed)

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


# A real `errstate` holds a token that cannot be rebuilt, so a `with` block must end in its graph.
# If it does not, the object outlives the trace, and the break moves up to where it is made.


@model(numpy.errstate)
def new_errstate(trace: Trace, /, **modes: str) -> Variable:
    wanted = dict.fromkeys(error_modes.KINDS if "all" in modes else (), modes.pop("all", ""))
    wanted |= modes
    if not wanted.keys() <= {*error_modes.KINDS} or not {*wanted.values()} <= {*error_modes.MODES}:
        raise Unsupported(Break.RAISES, "errstate() does not know these modes")
    return new_object(numpy.errstate, **{".modes": Constant(wanted), ".before": None})


def set_modes(trace: Trace, modes: Any) -> Constant:
    """Returns the modes as they were."""
    before = {kind: error_modes.error_mode(kind) for kind in modes.real}
    for kind, mode in modes.real.items():
        trace.torch_state.set(
            Switch(error_modes.error_mode, error_modes.set_error_mode, (kind,)), mode
        )
    return Constant(before)


@model(numpy.errstate.__enter__)
def enter(trace: Trace, state: Object, /) -> None:
    if state.source or state.fields[".before"]:
        raise unsupported("an errstate that was made outside this graph, or used before,")
    state.fields[".before"] = set_modes(trace, state.fields[".modes"])


@model(numpy.errstate.__exit__)
def leave(trace: Trace, state: Object, /, *exception: Variable) -> None:
    if state.source or not state.fields[".before"]:
        raise unsupported("leaving an errstate that began before this graph")
    set_modes(trace, state.fields[".before"])
