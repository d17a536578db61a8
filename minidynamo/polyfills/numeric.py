"""`math`, `re` and `operator`. Most of the first two are pure; some also take symbolic numbers."""

import math
import operator
import re
from typing import Any

from minidynamo.tracer import (
    data,
    iteration,
    operators,
    reading,
    registry,
)
from minidynamo.tracer.models.numeric import (
    iterate_constant,
    register_conversion,
    register_immutable,
)
from minidynamo.tracer.registry import model, pure
from minidynamo.tracer.trace import Trace
from minidynamo.tracer.values import (
    Constant,
    Variable,
    new_list,
)

register_immutable(re.Pattern, re.Match)
pure(re.compile, re.escape, re.findall, re.fullmatch, re.match, re.search, re.split, re.sub)

register_conversion(round, "__round__")
for _name in ("floor", "ceil", "trunc"):
    register_conversion(getattr(math, _name), f"__{_name}__")
for _name in ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tanh", "pow", "fabs"):
    register_conversion(getattr(math, _name), "")


@model(math.fsum)
def exact_sum(trace: Trace, items: Variable, /) -> Variable:
    return data.fold(trace, math.fsum, [new_list(iteration.all_items(trace, items))], {})


pure(*(each for each in vars(math).values() if callable(each) and id(each) not in registry.MODELS))


@model(range.__reversed__)
def reverse_range(trace: Trace, numbers: range, /) -> Variable:
    return iterate_constant(trace, Constant(numbers[::-1]))


def register_operator(function: Any, name: str, in_place: bool) -> None:
    @model(function)
    def binary(trace: Trace, left: Variable, right: Variable, /) -> Variable:
        return operators.binary(trace, name, left, right, in_place)


for _function, _meaning in operators.BINARY.items():
    register_operator(_function, *_meaning)
model(operator.setitem)(operators.set_item)
model(operator.contains)(operators.contains)
model(operator.is_)(reading.is_same)
