"""A symbol for each number that a graph reads from a tensor, or computes from such a number.

There is no algebra on them: every result is a new symbol. And there are no guards, since the value
is not known until the graph runs. `ShapeEnv` raises `NeedsData` if an op asks.
"""

from typing import Any

import torch

from minidynamo.scalars import lowering
from minidynamo.tensors import NeedsData, numbers, operators, torch_private
from minidynamo.tensors.expressions import Unbacked
from minidynamo.tensors.operators import tensors_in
from minidynamo.tracer.trace import Trace


class UnbackedSymbols:
    """What `ShapeEnv.unbacked` holds."""

    record = staticmethod(lowering.record)

    def __init__(self, may_break: bool) -> None:
        self.count, self.may_break = 0, may_break
        self.ranges: list[tuple[Any, Any, Any]] = []
        """The numbers that the latest op takes only within limits, each with its limits."""

    def check_arguments(self, op: Any, args: Any, kwargs: Any) -> None:
        """Such a number may be an operand, but not a size, a dimension or an index. Nor may it be
        an option that the derivative looks at: no part of the graph could then be lowered."""
        given = operators.bind(op, args, kwargs)
        has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))
        for argument in torch_private.schema_of(op).arguments:
            name, kind = argument.name, str(argument.type)
            is_plain = not (has_gradient and self.may_break) or name in ("other", "min", "max")
            if op.namespace != "aten" or not ("Tensor" in kind or ("number" in kind and is_plain)):
                if any(map(numbers.is_unbacked, operators.values_in(given[name]))):
                    raise NeedsData(f"its argument {name} was read from a tensor")


def new_symbol(trace: Trace, cls: type) -> Any:
    """A SymInt, SymFloat or SymBool, named as in PyTorch: u0, u1 and so on."""
    env = trace.fake_mode.shape_env
    symbols = env.unbacked = env.unbacked or UnbackedSymbols(not trace.options.fullgraph)
    while (name := f"u{symbols.count}") in env.symbols:
        symbols.count += 1
    env.symbols[name] = Unbacked(name, cls(1), is_size=False)
    return numbers.wrap(env, env.symbols[name])
