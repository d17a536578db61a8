"""The tracer's variable for a NumPy array, and what Python's syntax does with it."""

from typing import Any

import torch

from minidynamo.arrays import functions, recording
from minidynamo.arrays.fake_array import FakeArray
from minidynamo.arrays.probes import Operand, example_of
from minidynamo.guards.sources import Source
from minidynamo.tensors import Storage
from minidynamo.tracer import attributes, data, numbers, operators, reading
from minidynamo.tracer.breaks import Break, Unsupported
from minidynamo.tracer.kinds import PluginVariable
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import Constant, Number, Tensor, Variable, new_object

METADATA = frozenset({"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides"})
VIEWS = frozenset({"T", "mT", "real", "imag"})
OPERANDS = (int, float, bool, complex, list, tuple, *functions.SCALAR_TYPES)
CPU = Constant("cpu")
# The flags that follow from what is guarded, by their keys.
FLAGS = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "A": "aligned"}
FLAGS |= {name.upper(): name for name in (*FLAGS.values(), "contiguous", "fortran", "forc", "fnc")}


def flags_of(fake: FakeArray) -> Variable:
    """It cannot be rebuilt, so for any other use the graph breaks where it was read."""
    real = example_of(Operand(0, fake), is_zero=True).flags
    return new_object(type(real), **{name: Constant(real[key]) for key, name in FLAGS.items()})


class Array(PluginVariable):
    """A NumPy array, or a NumPy scalar that is not a constant."""

    def __init__(self, fake: FakeArray, source: Source | None = None, real: Any = None) -> None:
        super().__init__(fake.cls, fake, source, real)
        self.recipe: tuple[Any, list[Variable], dict[str, Variable]] | None = None
        """For a scalar made from numbers alone, the call that made it: it can yet be folded."""

    @property
    def storage(self) -> Storage:
        return self.fake.storage

    @property
    def is_known(self) -> bool:
        """Whether it is a scalar that depends on no array's data."""
        return self.recipe is not None or (self.fake.is_scalar and self.source is not None)

    def to_python(self, trace: Trace) -> Any:
        if not self.is_known:
            raise Unsupported(Break.TENSOR_DATA, "the data of an array is needed as a Python value")
        if self.recipe:
            return data.to_python(trace, data.fold(trace, *self.recipe))
        assert self.source
        numbers.refuse_if_it_keeps_changing(trace, self.source.name, repr(self.real), True)
        trace.guard(reading.constant_check(self.real, self.source))
        return self.real

    def truth(self, trace: Trace) -> bool:
        if not self.is_known:
            raise Unsupported(Break.DATA_BRANCH, "a branch depends on the data of an array")
        return bool(self.to_python(trace))

    def get_attribute(self, trace: Trace, name: str) -> Variable:
        if name in METADATA:
            return data.from_python(getattr(self.fake, name))
        if name in VIEWS:
            return self.record(trace, getattr, [self, Constant(name)], {})
        if name == "flags" and not self.fake.is_scalar:
            return flags_of(self.fake)
        return attributes.generic_get(trace, self, name)

    def as_index(self, trace: Trace) -> Variable:
        """One without dimensions is taken for a number, and `uint8` for a mask, with a warning."""
        if not self.fake.ndim or self.fake.dtype.kind not in "ib":
            return self
        dtype = Constant(torch.bool if self.fake.dtype.kind == "b" else torch.int64)
        return self.record(trace, torch.as_tensor, [self], {"dtype": dtype, "device": CPU})

    def record(
        self, trace: Trace, function: Any, args: list[Variable], kwargs: dict[str, Variable]
    ) -> Variable:
        return recording.record(trace, functions.syntax(function), args, kwargs)

    def binary(
        self, trace: Trace, name: str, left: Variable, right: Variable, in_place: bool
    ) -> Variable | None:
        other = right if self is left else left
        if isinstance(other, Tensor) and self.is_known:  # torch takes it for a number.
            number = Constant(self.to_python(trace))
            left, right = (number, right) if self is left else (left, number)
            return operators.binary(trace, name, left, right, in_place)
        if not isinstance(other, Array | Number | Tensor) and other.cls not in OPERANDS:
            return None
        if in_place and hasattr(left.cls, f"__i{name}__"):
            function = operators.function_of(f"i{name}")
            return self.record(trace, function, [left, right], {}) if self is left else None
        is_misprinted = name == "pow" and self is not left  # As `-2 ** x`, by FX.
        function = pow if is_misprinted else operators.function_of(name)
        return self.record(trace, function, [left, right], {})
