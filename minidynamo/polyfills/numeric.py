"""`math` and `re`, whose functions are pure. The commonest also take symbolic numbers."""

import math
import re

from minidynamo.tracer import (
    data,
    iteration,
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
